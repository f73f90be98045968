"""An unpacked data set. Files are found by name, since archives get nested in many ways."""

import os
import re
from collections import defaultdict

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.runtime.console import note


class Source:
    def __init__(self, folder: str | os.PathLike[str], dataset: str) -> None:
        self.folder = storage.absolute(folder)
        self.dataset = dataset
        self.paths = [
            entry.path for entry in storage.listing(self.folder) if "/__MACOSX/" not in entry.path
        ]
        if not self.paths:
            raise InputError(f"{os.fspath(folder)} is not a folder with files in it.")
        self.by_name: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.paths, key=len):
            self.by_name[path.rpartition("/")[2].lower()].append(path)
        self.absent: list[str] = []

    def find(self, ending: str) -> str | None:
        """The shallowest file whose path ends so, in any case."""
        candidates = self.by_name.get(ending.rpartition("/")[2].lower(), [])
        return next(
            (path for path in candidates if path.lower().endswith(f"/{ending.lower()}")), None
        )

    def require(self, ending: str) -> str:
        if path := self.find(ending):
            return path
        raise InputError(f"{self.folder} has no {ending}, which {self.dataset} needs.")

    def matching(self, pattern: str) -> dict[str, str]:
        """Paths that end with `pattern`, by its one group."""
        ending = re.compile(f"/{pattern}$", re.IGNORECASE)
        return {match[1]: path for path in self.paths if (match := ending.search(path))}

    def photo(self, ending: str, usual_folder: str) -> str:
        """A photo that is absent keeps its usual place, for training to count or to find later."""
        if path := self.find(ending):
            return path
        self.absent.append(f"{self.folder}/{usual_folder}/{ending}")
        return self.absent[-1]

    def report(self) -> None:
        if self.absent:
            note(
                f"{len(self.absent):,} photo(s) are listed but not there, such as {self.absent[0]}."
            )


def lines(path: str) -> list[str]:
    """The lines that are not blank. Users' tags in these sets hold a few broken characters."""
    if b"\0" in (data := storage.read_bytes(path))[:4]:
        raise InputError(f"{path} is not UTF-8 text. Use the file as its authors ship it.")
    found = (line.decode("utf-8-sig", "replace").strip() for line in data.splitlines())
    return [line for line in found if line]
