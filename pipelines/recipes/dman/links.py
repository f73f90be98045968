"""Which photos are linked: by a table of pairs, by a shared column, or by shared rare tags."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from vistaray.models.dman.links import Links
from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.records import Columns, records
from vistaray.pipelines.inputs.tables import LINK_ROLES, Reading, Row, positions_by_id, table_name
from vistaray.pipelines.runtime.console import note

MOST_HELD_OUT_PAIRS = 500
FEWEST_HELD_OUT_PAIRS = 10


def from_table(source: Any, rows: Sequence[Row], reading: Reading) -> Ragged:
    positions = positions_by_id(rows, "Links need every id to be different.")
    ends, unknown, first = array("i"), 0, ""
    for where, record in records(
        source, Columns(LINK_ROLES, (), reading.columns), reading.encoding
    ):
        try:
            names = cells.string(record.get("source")), cells.string(record.get("target"))
        except ValueError as error:
            raise InputError(f"{where}: a link's end {error}.") from None
        one, other = positions.get(names[0]), positions.get(names[1])
        if one is None or other is None:
            unknown, first = unknown + 1, first or f"{names[one is not None]!r} at {where}"
        elif one != other:
            ends.extend((one, other))
    if not ends:
        example = f" The first unknown id is {first}." if first else ""
        raise InputError(f"No link in {table_name(source)} joins two of the table's ids.{example}")
    if unknown:
        note(f"Left out {unknown:,} link(s) to ids that are not in the table, such as {first}.")
    return Ragged(np.arange(0, len(ends) + 1, 2), np.frombuffer(ends, np.int32))


def _sharing(values: Sequence[Sequence[str]]) -> Ragged:
    numbers: dict[str, int] = {}
    held = Ragged.of(
        [numbers.setdefault(value, len(numbers)) for value in items] for items in values
    )
    return held.transposed(len(numbers))


def from_column(rows: Sequence[Row]) -> Ragged:
    return _sharing([(row.group,) if row.group else () for row in rows])


def from_rare_tags(rows: Sequence[Row]) -> Ragged:
    """A tag is rare if at most ten photos have it, or one in a thousand of a larger table."""
    groups = _sharing([row.tags for row in rows])
    return groups.take(np.flatnonzero(groups.lengths <= max(10, len(rows) // 1000)))


def divide(
    groups: Ragged, splits: np.ndarray, hold_out: float
) -> tuple[Links, dict[str, np.ndarray]]:
    """The links to train on, and linked pairs to score on for valid and test.

    No link that touches a valid or test photo is trained on. If there are too few such links to
    score with, a share `hold_out` of the rest is kept back instead.
    """
    rng, train = np.random.default_rng(0), splits == "train"

    def sample(part: Ragged, anchors: np.ndarray) -> np.ndarray:
        links = Links.of(part, anchors | train)
        rows = rng.permutation(np.flatnonzero(anchors & (links.groups.lengths > 0)))
        rows = rows[:MOST_HELD_OUT_PAIRS]
        return np.stack([rows, links.neighbours(rows, rng)], 1)

    held = {}
    for name in ("valid", "test"):
        touching = np.flatnonzero(groups.keep((splits == name)[groups.values]).lengths)
        held[name] = sample(groups.take(touching), splits == name)
    count = min(int(hold_out * len(groups)), 2 * MOST_HELD_OUT_PAIRS)
    if len(held["valid"]) < FEWEST_HELD_OUT_PAIRS <= count // 2:
        # A table may list a link twice, or both ways round; its copies go with it.
        marks = np.zeros(len(groups), np.int64)
        np.add.at(marks, groups.owners, rng.integers(2**62, size=len(splits))[groups.values])
        chosen = rng.choice(len(groups), count, replace=False)
        for name, half in zip(held, np.array_split(chosen, 2), strict=True):
            held[name] = sample(groups.take(half), train)
        groups = groups.take(np.flatnonzero(~np.isin(marks, marks[chosen])))
    return Links.of(groups, train), held


def counts(links: Links) -> dict[str, int]:
    linked = int((links.groups.lengths > 0).sum())
    if not linked:
        note("No two training photos are linked, so the model will learn from tags alone.")
    return {"groups": len(links.members), "photos": linked}
