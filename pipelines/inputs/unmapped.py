"""Noticing photos in a column that no role reads, which would otherwise be ignored."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.columns import NO_COLUMN, SPARE, plain

ENOUGH_CELLS = 200  # a column is judged by this many of its filled cells
_ENOUGH_CHARACTERS = 2000  # of a cell
_ENOUGH_ITEMS = 3  # of a list
_FILE_NAME = re.compile(rf"[^\s.]\.(?:{cells.PHOTO_EXTENSIONS})(?=$|[?#&'\",;|\]}}\n])", re.I)
_PHOTO_WORD = re.compile(r"photo|image|img|picture|\bpics?\b|thumb", re.I)
_URL = re.compile(r"(?:^|['\"\[{])(?:https?|s3)://")
_FILE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF", b"RIFF", b"\x93NUMPY")
# Three bytes make four letters of base64, whatever follows them.
_BASE64_STARTS = [base64.b64encode(start[:3]).decode() for start in _FILE_STARTS]
_BASE64 = re.compile(
    rf"(?:^|['\"\[])(?:data:image/|(?:{'|'.join(_BASE64_STARTS)})[A-Za-z0-9+/]{{40}})"
)


def holds_photos(name: str, cell: Any) -> bool:
    """Whether a cell of the column `name` holds photos' file names, URLs or bytes."""
    if isinstance(cell, Mapping):
        return any(holds_photos(f"{name} {key}", value) for key, value in cell.items())
    if isinstance(cell, list | tuple | np.ndarray):
        return any(holds_photos(name, item) for item in cell[:_ENOUGH_ITEMS])
    if isinstance(cell, bytes):
        return cell.startswith(_FILE_STARTS)
    if not isinstance(cell, str):
        return False
    start = cell[:_ENOUGH_CHARACTERS].strip()
    if _FILE_NAME.search(start) or _BASE64.search(start):
        return True
    return bool(_PHOTO_WORD.search(plain(name)) and _URL.search(start))


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("[]", "{}") or cells.is_no_photo(cell)
    if isinstance(cell, np.ndarray):
        return not cell.size
    if isinstance(cell, list | tuple | Mapping):
        return not cell
    return cell is None or (isinstance(cell, float) and np.isnan(cell))


def _holds_objects(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(re.match(r"""\s*\[?\s*\{\s*['"][^'"]*['"]\s*:""", cell))
    if isinstance(cell, list | tuple | np.ndarray):
        return _holds_objects(cell[0])
    return isinstance(cell, Mapping)


@dataclass
class _Tally:
    filled: int = 0
    photos: int = 0
    objects: bool = False


class UnmappedPhotos:
    """Watches the spare columns of a table's files, one file after another."""

    def __init__(self, role: str, needed: bool) -> None:
        self.role = role
        self.needed = needed
        self.file = ""
        self.mapped = False
        self.tallies: dict[str, _Tally] = {}

    def see(self, where: str, record: Mapping[str, Any]) -> None:
        file = where.rpartition(",")[0]
        if file != self.file:
            self.check()
            self.file = file
            self.mapped = False
            self.tallies = {}
        # JSON rows need not share their keys, so one that has the role speaks for its file.
        self.mapped = self.mapped or self.role in record
        if self.mapped:
            return
        for key, cell in record.items():
            if key.startswith(SPARE):
                self._count(key.removeprefix(SPARE), cell)

    def _count(self, name: str, cell: Any) -> None:
        tally = self.tallies.get(name) or self.tallies.setdefault(name, _Tally())
        if tally.filled >= ENOUGH_CELLS or _is_empty(cell):
            return
        tally.filled += 1
        if holds_photos(name, cell):
            tally.photos += 1
            tally.objects = _holds_objects(cell)

    def check(self) -> None:
        """Refuse the file so far if most filled cells of a spare column hold photos."""
        names = [name for name, tally in self.tallies.items() if 2 * tally.photos > tally.filled]
        if self.mapped or not names:
            return
        names.sort(key=lambda name: not _PHOTO_WORD.search(plain(name)))
        message = (
            f"{self.file or 'The table'} has no column {self.role!r}, but seems to hold photos in "
            f"{' and '.join(map(repr, names))}. "
        )
        option = f"--column {self.role}={names[0]}"
        if self.tallies[names[0]].objects:
            message += f"Replace each object there by its path or URL, and give {option}"
        else:
            message += f"Read them with {option}"
        if not self.needed:
            message += f", or say that there are no photos with --column {self.role}={NO_COLUMN}"
        raise InputError(f"{message}.")
