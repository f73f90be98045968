"""Telling that two rows are the same review or photo, whatever their ids, labels and file names.

A row's *marks* are a number for its wording and one for the content of each of its photos. Rows
that share a mark are alike, unless the mark is *common*, as a stock photo's is, or that of "Good".

Saved models hold these numbers, so no formula here may change.
"""

import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np

from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.storage import digest

Keys = Mapping[Any, str]  # for each readable photo, the key of its content
Marks = tuple[int, ...]  # one row's, sorted

HASH_DIGITS = 15  # hexadecimal, so that a hash fits an int64
# A mark is common if more rows have it than both of these: too many to be copies of one review.
COMMON_SHARE = 0.1
COMMON_ROWS = 10
VARIATION_SELECTORS = "\ufe0e\ufe0f"  # they only choose how an emoji is drawn


def _hash(*parts: str) -> int:
    return int(digest(*parts)[:HASH_DIGITS], 16)


class _WithoutPunctuation(dict[int, str]):
    """For `str.translate`: drops punctuation, spaces and invisible characters, but not emoji."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        dropped = (
            category.startswith(("P", "Z"))
            or category in ("Cc", "Cf")
            or character in string.punctuation + VARIATION_SELECTORS
        )
        self[code] = "" if dropped else character
        return self[code]


_WITHOUT_PUNCTUATION = _WithoutPunctuation()


def _wording(row: Row) -> str:
    text = unicodedata.normalize("NFKC", row.text).casefold()
    return text.translate(_WITHOUT_PUNCTUATION) or "".join(text.split())  # ":)" is not ":("


def _contents(row: Row, keys: Keys) -> list[str]:
    return [keys[photo] for photo in row.photos if photo in keys]


def wording_mark(row: Row) -> int:
    return _hash("words", _wording(row))


def marks_of(row: Row, keys: Keys) -> Marks:
    marks = {_hash("photo", content) for content in _contents(row, keys)}
    if row.text or not marks:  # rows that hold nothing are all alike
        marks.add(wording_mark(row))
    return tuple(sorted(marks))


def common_marks(marks: Sequence[Marks]) -> set[int]:
    most = max(COMMON_ROWS, COMMON_SHARE * len(marks))
    counts = Counter(chain.from_iterable(marks))
    return {mark for mark, count in counts.items() if count > most}


def identity(row: Row, contents: Iterable[str]) -> int:
    """One number for a row's exact words, in any case and spacing, with these photo contents."""
    text = row.marked_up or row.text
    return _hash(" ".join(text.casefold().split()), *sorted(contents))


def identities(rows: Sequence[Row], keys: Keys) -> np.ndarray:
    return np.array([identity(row, _contents(row, keys)) for row in rows], np.int64)


def _earlier_identities(row: Row, keys: Keys) -> Iterator[int]:
    """The row's identity, and those that it had if training read only some of its photos."""
    contents = _contents(row, keys)
    if row.text or not contents:
        yield identity(row, ())
    for place, content in enumerate(contents):
        before = contents[:place]
        yield identity(row, [content])
        yield identity(row, [*before, content])
        yield identity(row, before + contents[place + 1 :])


def _sorted(numbers: Iterable[int] = ()) -> np.ndarray:
    return np.unique(np.fromiter(numbers, np.int64))


def _count_held(held: np.ndarray, lists: Sequence[Sequence[int]]) -> np.ndarray:
    """How many of each list's numbers are in the sorted array `held`."""
    numbers = np.fromiter(chain.from_iterable(lists), np.int64)
    found = np.searchsorted(held, numbers, "right") > np.searchsorted(held, numbers, "left")
    owners = np.repeat(np.arange(len(lists)), [len(numbers) for numbers in lists])
    return np.bincount(owners[found], minlength=len(lists))


@dataclass(frozen=True)
class Memory:
    """What a model keeps of the rows that it was trained and validated on. Each array is sorted."""

    telling: np.ndarray = field(default_factory=_sorted)  # their marks that are not common
    common: np.ndarray = field(default_factory=_sorted)
    identities: np.ndarray = field(default_factory=_sorted)  # all that a model of 0.1.0 kept

    @classmethod
    def of(cls, marks: Sequence[Marks], learned: np.ndarray) -> "Memory":
        """From the marks of a whole table, and a mask of the rows to remember."""
        held = set(chain.from_iterable(compress(marks, learned)))
        common = common_marks(marks)
        return cls(_sorted(held - common), _sorted(held & common))

    @property
    def only_exact(self) -> bool:
        return len(self.identities) > 0

    def knows_marks(self, marks: Sequence[Marks]) -> np.ndarray:
        """One telling mark is enough. Common ones count only in a row that holds nothing new."""
        sizes = np.array([len(of_row) for of_row in marks], int)
        return (_count_held(self.telling, marks) > 0) | (_count_held(self.common, marks) == sizes)

    def knows_wording(self, rows: Sequence[Row]) -> np.ndarray:
        """The rows that are known whatever their photos, which then need not be read."""
        marks = [[wording_mark(row)] if row.text else [] for row in rows]
        return _count_held(self.telling, marks) > 0

    def knows(self, rows: Sequence[Row], keys: Keys) -> np.ndarray:
        """For each row, whether it or one like it is remembered."""
        marks = [marks_of(row, keys) for row in rows]
        if not self.only_exact:
            return self.knows_marks(marks)
        # Identities find exact copies only, but those that they find give away their marks.
        earlier = [list(_earlier_identities(row, keys)) for row in rows]
        return Memory.of(marks, _count_held(self.identities, earlier) > 0).knows_marks(marks)
