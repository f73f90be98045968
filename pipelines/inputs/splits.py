"""Which rows train, validate and test, and whether any stand on two sides."""

from collections.abc import Mapping, Sequence

import numpy as np

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.storage import digest

NAMES = ("train", "valid", "test")
HELD_OUT = 0.1  # for each of valid and test


def _wording(row: Row) -> str:
    return " ".join(row.text.casefold().split())


def _hash(*parts: str) -> int:
    return int(digest(*parts)[:15], 16)


def identities(rows: Sequence[Row], keys: Mapping[str, str]) -> np.ndarray:
    """A number for each row's words and photo contents, whatever its id, label or file names."""
    return np.array(
        [_hash(_wording(r), *sorted(keys[p] for p in r.photos if p in keys)) for r in rows]
    )


def likeness(rows: Sequence[Row], keys: Mapping[str, str]) -> np.ndarray:
    """The same number for duplicates: rows with the same words or, without words, the same
    photos."""
    worded = np.array([_hash(_wording(row)) if row.text else -1 for row in rows])
    bare = np.flatnonzero(worded < 0)
    worded[bare] = identities([rows[place] for place in bare.tolist()], keys)
    return worded


def assign(rows: Sequence[Row], keys: Mapping[str, str]) -> np.ndarray:
    """Each row's split: as given, or from a hash of the row that no seed or row order changes."""
    splits, hashes = np.array([row.split for row in rows], "U5"), likeness(rows, keys)
    if (splits == "").all():
        splits[:], lacking = "train", ["test", "valid"]
    elif (splits == "").any():
        where = rows[int(np.argmax(splits == ""))].where
        raise InputError(
            f"{where} has no split, though other rows do. Fill in train, valid or test."
        )
    else:
        lacking = [] if "valid" in splits else ["valid"]
    if "train" not in splits:
        raise InputError("No usable row has the split train.")
    for turn, name in enumerate(reversed(lacking)):
        free = splits == "train"
        if len(np.unique(hashes[free])) < 2:
            raise InputError("There are too few different rows to set any aside. Add more rows.")
        chosen = free & (hashes < (turn + 1) * HELD_OUT * 16**15)
        if not chosen.any() or (chosen == free).all():  # a tiny table
            chosen = free & (hashes == hashes[free].min())
        splits[chosen] = name
    return splits


def training_rows(rows: Sequence[Row], splits: np.ndarray | None = None) -> list[Row]:
    """Without `splits`, as far as can be told before any photo is read."""
    if splits is None:
        splits = assign(rows, {photo: photo for row in rows for photo in row.photos})
    return [row for row, side in zip(rows, splits, strict=True) if side == "train"]


def leaks(rows: Sequence[Row], splits: np.ndarray, keys: Mapping[str, str]) -> dict[str, int]:
    """How many valid and test rows duplicate a training row."""
    hashes = likeness(rows, keys)
    leaked = np.isin(hashes, hashes[splits == "train"]) & (splits != "train")
    if leaked.any():
        note(
            f"{leaked.sum():,} valid or test row(s) duplicate a training row, such as "
            f"{rows[int(leaked.argmax())].where}. Their scores will be too high."
        )
    return {name: int((leaked & (splits == name)).sum()) for name in NAMES[1:]}


def by_name(splits: np.ndarray) -> dict[str, np.ndarray]:
    return {name: np.flatnonzero(splits == name) for name in NAMES}
