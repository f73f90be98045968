"""Claims on a name in the store, across machines. A killed holder's claim lapses.

A claim is a file of three lines: its owner, a token that tells this holder from every other, and a
stamp that changes at each renewal. It is only ever replaced on condition of what it holds.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.runtime.console import note

RENEW_EVERY_SECONDS = 2.0
LAPSES_SECONDS = 60.0
LOOK_EVERY_SECONDS = 0.2
ANNOUNCE_AFTER_SECONDS = 10.0
# A job that is ending waits no longer for S3, since the claim would lapse anyway.
RELEASE_SECONDS = 10.0


class TakenError(Exception):
    """A living process holds the claim."""


class LostClaimError(VistarayError):
    """The claim lapsed, and another job may hold it."""


def owner_of(content: bytes) -> str:
    return content.partition(b"\n")[0].decode(errors="replace")


class Claim:
    def __init__(self, path: str, owner: str) -> None:
        self.path = path
        self.owner = owner
        self._holder = f"{owner}\n{uuid.uuid4().hex}\n".encode(errors="replace")
        self._renewed_at = time.monotonic()
        self._lost = False

    def check(self) -> None:
        """Raise LostClaimError unless the claim is still this holder's."""
        overdue = time.monotonic() - self._renewed_at > 2 * RENEW_EVERY_SECONDS
        if self._lost or (overdue and not self.renew()):
            raise LostClaimError(
                f"This job lost its claim on {self.path}, as happens after a minute without a "
                "sign of life, and another job may have taken over. It stops so as not to "
                "overwrite that one's work. Run the command again."
            )

    def _content(self) -> bytes:
        return self._holder + uuid.uuid4().hex.encode()

    def _is_mine(self, content: bytes) -> bool:
        return content.startswith(self._holder)

    def renew(self) -> bool:
        """Whether the claim was still this holder's."""
        started = time.monotonic()
        if self._lost or not storage.replace_if(self.path, self._is_mine, self._content()):
            self._lost = True
            return False
        self._renewed_at = started
        return True

    def take(self) -> None:
        while True:
            with suppress(FileExistsError):
                storage.create(self.path, self._content())
                break
            with suppress(FileNotFoundError):  # released just now
                if self._take_over(self._wait_until_lapsed()):
                    break
        self._renewed_at = time.monotonic()

    def _take_over(self, lapsed: bytes) -> bool:
        return storage.replace_if(self.path, lambda content: content == lapsed, self._content())

    def _wait_until_lapsed(self) -> bytes:
        """The content of a claim that nobody renews. Raises TakenError if somebody does."""
        first = storage.read_bytes(self.path)
        if self.owner and owner_of(first) == self.owner:
            return first
        if not first and storage.is_s3(self.path):  # a lock file, copied here with a local store
            return first
        # Looks are counted, not seconds: while S3 is away, the holder cannot renew either.
        for look in range(round(LAPSES_SECONDS / LOOK_EVERY_SECONDS)):
            if look == round(ANNOUNCE_AFTER_SECONDS / LOOK_EVERY_SECONDS):
                note(f"Waiting up to a minute for {self.path}, which a killed job may have left.")
            time.sleep(LOOK_EVERY_SECONDS)
            if storage.read_bytes(self.path) != first:
                raise TakenError
        return first

    def release(self) -> None:
        if self.renew():  # which keeps everyone else off for the time that deleting takes
            storage.remove(self.path)


@contextmanager
def claimed(path: str, owner: str = "", wait: bool = False) -> Iterator[Claim]:
    """Hold a claim for a block. If a living process has it, `wait` or raise TakenError.

    Name an `owner` only if none of its other processes can be holding this claim: one that it left
    behind is then taken at once."""
    claim = Claim(path, owner)
    while True:
        try:
            claim.take()
            break
        except TakenError:
            if not wait:
                raise
    finished = threading.Event()

    def keep_renewing() -> None:
        while not finished.wait(RENEW_EVERY_SECONDS):
            with suppress(OSError, VistarayError):  # `check` will try too, and report it
                if not claim.renew():
                    return

    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield claim
    finally:
        finished.set()
        thread.join(RELEASE_SECONDS)
        if not thread.is_alive():
            with suppress(OSError, VistarayError), storage.impatient(RELEASE_SECONDS):
                claim.release()
