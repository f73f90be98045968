"""Which photos are linked: by a table of pairs, by a shared column, or by shared rare tags."""

from array import array
from collections.abc import Sequence

import numpy as np

from vistaray.models.dman.links import Links
from vistaray.models.dman.scores import FEWEST_PAIRS
from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged, numbered
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.records import Table, records
from vistaray.pipelines.inputs.tables import LINK_ROLES, Reading, Row, positions_by_id, table_name
from vistaray.pipelines.runtime.console import note

MOST_HELD_OUT_PAIRS = 500  # for each of valid and test; every pair is scored against every other
# A tag is rare, and so links its photos, if at most this many have it, or one in so many of
# the tagged photos.
MOST_WITH_RARE_TAG = 10
RARE_IS_ONE_IN = 1000


def from_table(source: Table, rows: Sequence[Row], reading: Reading) -> Ragged:
    positions = positions_by_id(rows, "Links need every id to be different.")
    columns = reading.roles(LINK_ROLES)
    ends = array("i")  # far smaller than a list, for millions of links
    left_out = 0
    first_unknown = ""
    for where, record in records(source, columns, reading.encoding):
        try:
            ids = [cells.string(record.get(role)) for role in LINK_ROLES]
        except ValueError as error:
            raise InputError(f"{where}: a link's end {error}.") from None
        if not any(ids):  # a blank line
            continue
        unknown = [name for name in ids if name not in positions]
        if unknown:
            left_out += 1
            first_unknown = first_unknown or f"{unknown[0]!r} at {where}"
        elif ids[0] != ids[1]:
            ends.extend(positions[name] for name in ids)
    if not ends:
        example = f" The first unknown id is {first_unknown}." if left_out else ""
        raise InputError(f"No link in {table_name(source)} joins two of the table's ids.{example}")
    if left_out:
        note(
            f"Left out {left_out:,} link(s) to ids that are not in the table, "
            f"such as {first_unknown}."
        )
    return Ragged(np.arange(0, len(ends) + 1, 2), np.frombuffer(ends, np.int32))


def _sharing(values: Sequence[Sequence[str]]) -> Ragged:
    """For each distinct value, the rows that have it."""
    distinct, values_of_rows = numbered(values)
    return values_of_rows.transposed(len(distinct))


def from_column(rows: Sequence[Row]) -> Ragged:
    return _sharing([(row.group,) if row.group else () for row in rows])


def from_rare_tags(rows: Sequence[Row]) -> Ragged:
    groups = _sharing([row.tags for row in rows])
    tagged = sum(bool(row.tags) for row in rows)
    most = max(MOST_WITH_RARE_TAG, tagged // RARE_IS_ONE_IN)
    return groups.take(np.flatnonzero(groups.lengths <= most))


def divide(
    groups: Ragged, splits: np.ndarray, hold_out: float
) -> tuple[Links, dict[str, np.ndarray]]:
    """The links to train on, and linked pairs to score on for valid and test.

    No link that touches a valid or test photo is trained on. If there are too few such links to
    score with, a share `hold_out` of the rest is kept back instead.
    """
    rng = np.random.default_rng(0)  # the same for every seed, so that runs can be compared
    train = splits == "train"
    groups = _in_standard_form(groups, len(splits))

    pairs = {}
    for name in ("valid", "test"):
        in_split = splits == name
        members_in_split = groups.keep(in_split[groups.values]).lengths
        touching = groups.take(np.flatnonzero(members_in_split))
        pairs[name] = _sample_pairs(Links.of(touching, in_split | train), in_split, rng)

    spare = min(int(hold_out * len(groups)), 2 * MOST_HELD_OUT_PAIRS)
    if len(pairs["valid"]) < FEWEST_PAIRS and spare >= 2 * FEWEST_PAIRS:
        kept_back = rng.choice(len(groups), spare, replace=False)
        for name, half in zip(pairs, np.array_split(kept_back, 2), strict=True):
            pairs[name] = _sample_pairs(Links.of(groups.take(half), train), train, rng)
        groups = groups.take(np.setdiff1d(np.arange(len(groups)), kept_back))
    return Links.of(groups, train), pairs


def _sample_pairs(links: Links, may_be_first: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[n, 2]: different photos that the mask allows, each with a photo that it is linked to."""
    candidates = np.flatnonzero(may_be_first & links.linked)
    firsts = rng.permutation(candidates)[:MOST_HELD_OUT_PAIRS]
    return np.stack([firsts, links.neighbours(firsts, rng)], 1)


def _in_standard_form(groups: Ragged, photos: int) -> Ragged:
    """The same links, whatever the order, direction and repeats that they were listed with."""
    groups = groups.take(np.flatnonzero(groups.lengths > 1))
    groups = Ragged(groups.offsets, groups.values[np.lexsort((groups.values, groups.owners))])

    # Groups with the same members have the same sum of a random number for each; no others do.
    photo_numbers = np.random.default_rng(0).integers(2**62, size=photos)
    sums = np.zeros(len(groups), np.int64)
    np.add.at(sums, groups.owners, photo_numbers[groups.values])
    groups = groups.take(np.unique(sums, return_index=True)[1])

    # Ordered by their first two members and their size, which rows without links cannot change.
    starts = groups.offsets[:-1]
    keys = groups.lengths, groups.values[starts + 1], groups.values[starts]
    return groups.take(np.lexsort(keys))


def counts(links: Links) -> dict[str, int]:
    linked = int(links.linked.sum())
    if not linked:
        note("No two training photos are linked, so the model will learn from tags alone.")
    return {"groups": len(links.members), "photos": linked}
