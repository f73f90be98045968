"""Lists of integer lists in two flat arrays, so that batches are cut without padding or loops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np


@dataclass(frozen=True)
class Ragged:
    offsets: np.ndarray  # [lists + 1]
    values: np.ndarray  # [offsets[-1]]

    @classmethod
    def from_lengths(cls, lengths: np.ndarray | Sequence[int], values: np.ndarray) -> "Ragged":
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(offsets, values)

    @classmethod
    def of(cls, lists: Iterable[Sequence[int]]) -> "Ragged":
        lists = list(lists)
        values = np.fromiter(chain.from_iterable(lists), np.int64)
        return cls.from_lengths([len(items) for items in lists], values)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """For each value, the list that holds it."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def places(self) -> np.ndarray:
        """For each value, its position in its own list."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def take(self, indices: np.ndarray) -> "Ragged":
        """These lists, in this order."""
        starts = self.offsets[indices]
        lengths = self.offsets[indices + 1] - starts
        new_starts = np.cumsum(lengths) - lengths
        # All values of a list move by the same distance, from its old start to its new one.
        distances = np.repeat(starts - new_starts, lengths)
        sources = np.arange(len(distances)) + distances
        return Ragged.from_lengths(lengths, self.values[sources])

    def keep(self, mask: np.ndarray) -> "Ragged":
        """The same lists, with only the values where `mask` holds."""
        lengths = np.bincount(self.owners[mask], minlength=len(self))
        return Ragged.from_lengths(lengths, self.values[mask])

    def transposed(self, size: int) -> "Ragged":
        """For each value below `size`, the lists that hold it."""
        order = np.argsort(self.values, kind="stable")
        owners = self.owners.astype(self.values.dtype)[order]
        return Ragged.from_lengths(np.bincount(self.values, minlength=size), owners)

    def flags(self, size: int) -> np.ndarray:
        """[lists, size], with 1 where a list holds the value."""
        flags = np.zeros((len(self), size), np.float32)
        flags[self.owners, self.values] = 1
        return flags


def numbered(lists: Iterable[Iterable[str]]) -> tuple[list[str], Ragged]:
    """The distinct strings, and the lists as their numbers."""
    numbers: dict[str, int] = {}
    ragged = Ragged.of(
        [numbers.setdefault(item, len(numbers)) for item in items] for items in lists
    )
    return list(numbers), ragged
