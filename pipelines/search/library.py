"""The photos that a table names, as they are now on disk, on S3 or on the web."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from vistaray.pipelines import storage
from vistaray.pipelines.inputs import likeness, photos
from vistaray.pipelines.inputs.failures import Failures
from vistaray.pipelines.inputs.photos import UnreadableError
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.predictor import batched
from vistaray.pipelines.search.addresses import unsigned

PHOTOS_AT_ONCE = 512  # so that too many failures stop the job early


def content_number(key: str) -> int:
    """What an index keeps of the key of a photo's content."""
    return likeness.identity(Row("", ""), [key])


def _folder(address: str) -> str:
    return address.partition("?")[0].rpartition("/")[0]


class Library:
    def __init__(
        self,
        addresses: Sequence[str],
        indexed: Iterable[str],
        allow_private: bool,
        failures: Failures,
    ) -> None:
        """`addresses` are the table's, and `indexed` those that the index holds."""
        self.failures = failures
        self._allow_private = allow_private
        self._version = partial(photos.version, allow_private=allow_private)
        self._contents: dict[str, int] = {}
        self._indexed_folders = set(map(_folder, indexed))
        self._vanished: dict[str, str] = {}  # from those folders, each with its reason
        # For each photo that is there, a mark that changes when it does; empty if there is none.
        self.stamps = {
            address: version and storage.digest(unsigned(address), version)
            for address, version in self._each(self._look_for, addresses).items()
            if address not in self._vanished
        }
        self._folders = set(map(_folder, self.stamps))
        self._count_vanished()

    def _look_for(self, address: str) -> str:
        """A photo's version. One that may have been deleted is no failure until that is known."""
        try:
            return self._version(address)
        except UnreadableError as error:
            if not error.missing or _folder(unsigned(address)) not in self._indexed_folders:
                raise
            self._vanished[address] = str(error)
            return ""

    def _count_vanished(self) -> None:
        """A photo was deleted if others are still beside it, and that stops no job. But the loss
        of most of a library is more likely an accident."""
        most_remain = len(self.stamps) >= len(self._vanished)
        deleted = []
        unexplained = []
        for address, reason in sorted(self._vanished.items()):
            if most_remain and _folder(address) in self._folders:
                deleted.append((address, reason))
            else:
                unexplained.append((address, reason))
        self.failures.excuse(deleted)
        self.failures.add(unexplained)

    def _each(self, work: Callable[[str], str], addresses: Iterable[str]) -> dict[str, str]:
        done: dict[str, str] = {}
        for some in batched(addresses, PHOTOS_AT_ONCE):
            results = dict(zip(some, photos.each(work, some), strict=True))
            done |= {address: got for address, got in results.items() if isinstance(got, str)}
            self.failures.add([(a, str(error)) for a, error in results.items() if a not in done])
        return done

    def has(self, address: str) -> bool:
        return address in self.stamps and address not in self.failures.reasons

    def contents(self, addresses: Iterable[str]) -> dict[str, int]:
        """The content numbers of those that can be read. Each photo is read once."""
        wanted = [address for address in dict.fromkeys(addresses) if self.has(address)]

        def key(address: str) -> str:
            return storage.digest(photos.fetch(address, self._allow_private))

        keys = self._each(key, [address for address in wanted if address not in self._contents])
        self._contents |= {address: content_number(key) for address, key in keys.items()}
        return {address: self._contents[address] for address in wanted if self.has(address)}

    def missing_among(self, addresses: Iterable[str]) -> set[str]:
        """Those that no longer exist, of addresses that the table need not name."""
        addresses = list(dict.fromkeys(addresses))
        results = zip(addresses, photos.each(self._version, addresses), strict=True)
        return {a for a, got in results if isinstance(got, UnreadableError) and got.missing}

    def folder_is_there(self, address: str) -> bool:
        """Whether anything else is in a photo's folder. A disk that is not mounted leaves none, or
        an empty one."""
        folder = _folder(address)
        if folder in self._folders:
            return True
        if "://" in folder or not os.path.isdir(folder):
            return False
        with os.scandir(folder) as entries:
            return any(not entry.name.startswith(".") for entry in entries)
