"""Which rows train, validate and test, and whether any stand on two sides.

Rows that are alike form a group, and each group draws a *lot* from 0 to 1, which is a hash of its
content. So no seed or row order changes a split, and few rows change sides as a table grows.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs import likeness
from vistaray.pipelines.inputs.grouping import (
    ENOUGH_TO_DRAW_FROM,
    LARGEST_HELD_OUT,
    SMALL_ROWS,
    group_rows,
)
from vistaray.pipelines.inputs.likeness import Keys, Marks, Memory
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.runtime.console import note

NAMES = ("train", "valid", "test")
HELD_OUT = 0.1  # for each of valid and test
FIRST_LOT = {"valid": 0.0, "test": HELD_OUT}
# Where groups put a split further than this share from its size, it is filled by count instead.
TOLERANCE = 0.2
# A group over this share of the rows would dominate a score, so it trains.
SMALL_SHARE = 0.01


def _lots(rows: Sequence[Row], keys: Keys, common: set[int], groups: np.ndarray) -> np.ndarray:
    """Each group's lot: the hash of one member's words or, if those say little, of all of it."""
    hashes = np.array([likeness.identity(row, ()) for row in rows])
    says_little = np.array([not row.text or likeness.wording_mark(row) in common for row in rows])
    hashes[says_little] = likeness.identities(list(compress(rows, says_little)), keys)
    # The last digits choose the member. The smallest hash would give large groups small lots.
    order = np.lexsort((hashes, hashes % 2**24))
    _, first = np.unique(groups[order], return_index=True)
    return hashes[order[first]] / 16**likeness.HASH_DIGITS


def _small(sizes: np.ndarray) -> np.ndarray:
    """The groups that may be held out: the small ones, or the smallest that hold enough rows."""
    total = sizes.sum()
    ascending = np.sort(sizes)
    enough = ascending[np.searchsorted(ascending.cumsum(), ENOUGH_TO_DRAW_FROM * total)]
    return sizes <= max(SMALL_ROWS, SMALL_SHARE * total, min(enough, LARGEST_HELD_OUT * total))


def _by_lot(lots: np.ndarray, allowed: np.ndarray, names: Sequence[str]) -> np.ndarray:
    sides = np.full(len(lots), "train")
    for name in names:
        free = sides == "train"
        chosen = free & allowed & (lots < FIRST_LOT[name] + HELD_OUT)
        if not chosen.any() or (chosen == free).all():  # a tiny table
            chosen = np.lexsort((lots, ~allowed, ~free))[0]
        sides[chosen] = name
    return sides


def _by_count(
    lots: np.ndarray, allowed: np.ndarray, names: Sequence[str], sizes: np.ndarray
) -> np.ndarray:
    """Each split takes groups from its first lot on, wherever that brings it nearer its size."""
    sides = np.full(len(lots), "train")
    wanted = HELD_OUT * min(sizes.sum(), sizes[allowed].sum() / ENOUGH_TO_DRAW_FROM)
    for name in reversed(names):  # test first, so that it keeps the groups that its lots give it
        order = np.argsort((lots - FIRST_LOT[name]) % 1, kind="stable")
        free = order[sides[order] == "train"]
        taken = 0
        for group in free[allowed[free]]:
            if taken + sizes[group] / 2 < wanted:
                sides[group] = name
                taken += sizes[group]
        if not taken:
            sides[free[sizes[free].argmin()]] = name
    return sides


def _hold_out(rows: Sequence[Row], keys: Keys, names: Sequence[str]) -> np.ndarray:
    """Each row's split: train, or one of `names`."""
    marks = [likeness.marks_of(row, keys) for row in rows]
    common = likeness.common_marks(marks)
    groups = group_rows(marks, common)
    sizes = np.bincount(groups)
    if len(sizes) <= len(names):
        raise InputError("There are too few different rows to set any aside. Add more rows.")
    lots = _lots(rows, keys, common, groups)
    allowed = _small(sizes)
    holds_nothing_new = np.array([common.issuperset(of_row) for of_row in marks])
    allowed[groups[holds_nothing_new]] = False

    sides = _by_lot(lots, allowed, names)
    shares = np.array([sizes[sides == name].sum() / len(rows) for name in names])
    if sizes.max() > 1 and (abs(shares - HELD_OUT) > TOLERANCE * HELD_OUT).any():
        sides = _by_count(lots, allowed, names, sizes)
    return sides[groups]


def assign(rows: Sequence[Row], keys: Keys) -> np.ndarray:
    """Each row's split. Where the table gives none, or no valid rows, they come out of train."""
    sides = np.array([row.split for row in rows], "U5")
    if (sides == "").all():
        return _hold_out(rows, keys, ["valid", "test"])
    if (sides == "").any():
        where = rows[int(np.argmax(sides == ""))].where
        raise InputError(
            f"{where} has no split, though other rows do. Fill in train, valid or test."
        )
    if "train" not in sides:
        raise InputError("No usable row has the split train.")
    if "valid" not in sides:
        sides[sides == "train"] = _hold_out(training_rows(rows, sides), keys, ["valid"])
    return sides


def training_rows(rows: Sequence[Row], sides: np.ndarray | None = None) -> list[Row]:
    """Without `sides`, as far as can be told before any photo is read."""
    if sides is None:
        sides = assign(rows, {photo: photo for row in rows for photo in row.photos})
    return list(compress(rows, sides == "train"))


def _leaked(marks: Sequence[Marks], sides: np.ndarray) -> np.ndarray:
    like_train = Memory.of(marks, sides == "train").knows_marks(marks)
    like_train_or_valid = Memory.of(marks, sides != "test").knows_marks(marks)
    return (like_train & (sides == "valid")) | (like_train_or_valid & (sides == "test"))


def leaks(rows: Sequence[Row], sides: np.ndarray, keys: Keys) -> dict[str, int]:
    """How many valid rows are like a training row, and test rows like a training or valid one."""
    leaked = _leaked([likeness.marks_of(row, keys) for row in rows], sides)
    if leaked.any():
        note(
            f"{leaked.sum():,} valid or test row(s) duplicate a training row's words or photo, "
            f"such as {rows[int(leaked.argmax())].where}. Their scores will be too high; "
            "`vistaray evaluate` leaves them out."
        )
    return {name: int((leaked & (sides == name)).sum()) for name in NAMES[1:]}


def by_name(sides: np.ndarray) -> dict[str, np.ndarray]:
    return {name: np.flatnonzero(sides == name) for name in NAMES}
