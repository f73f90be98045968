"""The groups of rows that a split keeps on one side. None depends on the order of the rows."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from vistaray.pipelines.inputs.likeness import Marks

# A group of up to this many rows can always be held out, and one over this share of them never.
SMALL_ROWS = 5
LARGEST_HELD_OUT = 0.2
# Valid and test take a fifth of the rows. So that training is left as many of their kind, they
# are drawn from twice that share.
ENOUGH_TO_DRAW_FROM = 0.4
# A chain is cut into pieces of at most this share. Longer pieces have fewer ends, where rows leak.
LONGEST_PIECE = 0.05
SIDES = 3


def _joined(rows: Sequence[Marks], ignored: Collection[int], largest: float) -> np.ndarray:
    """Each row's group, by union-find. Rare marks go first: they say most about a row."""
    parents = list(range(len(rows)))
    sizes = [1] * len(rows)

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    holders = defaultdict(list)
    for row, marks in enumerate(rows):
        for mark in marks:
            holders[mark].append(row)
    shared = [mark for mark in holders if len(holders[mark]) > 1 and mark not in ignored]
    for mark in sorted(shared, key=lambda mark: (len(holders[mark]), mark)):
        first, *others = holders[mark]
        for other in others:
            kept, added = root(first), root(other)
            if kept != added and sizes[kept] + sizes[added] <= largest:
                parents[added] = kept
                sizes[kept] += sizes[added]
    return np.unique([root(row) for row in range(len(rows))], return_inverse=True)[1]


def _can_be_split(groups: np.ndarray) -> bool:
    sizes = np.bincount(groups)
    may_be_held_out = sizes <= max(SMALL_ROWS, LARGEST_HELD_OUT * len(groups))
    return len(sizes) >= SIDES and sizes[may_be_held_out].sum() >= ENOUGH_TO_DRAW_FROM * len(groups)


def group_rows(marks: Sequence[Marks], common: Collection[int]) -> np.ndarray:
    """Each row's group, numbered from 0. Rows that share a mark are in one group, as far as that
    leaves enough to hold out. Past that, common marks are ignored, and then chains are cut."""
    distinct = sorted(set(marks))  # so exact copies are never parted
    groups = _joined(distinct, (), len(distinct))
    if not _can_be_split(groups):
        groups = _joined(distinct, common, len(distinct))
    if not _can_be_split(groups):
        groups = _joined(distinct, common, LONGEST_PIECE * len(distinct))
    group_of = dict(zip(distinct, groups.tolist(), strict=True))
    return np.array([group_of[of_row] for of_row in marks])
