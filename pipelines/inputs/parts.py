"""What the names of a table's parts say about their rows."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from vistaray.pipelines.inputs.cells import SPLITS

NO_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"  # as Hive, Spark and Arrow write a missing one
_SHARD_WORDS = {"of", "part", "shard"}  # as in train-00000-of-00004
_SPLIT_WORDS = {
    word + ending: split
    for word, split in (SPLITS | {"eval": "valid"}).items()
    for ending in ("", "set", "data")  # as in trainset.csv and testData.csv
}


def in_order(names: Sequence[str]) -> list[str]:
    """Part 2 comes before part 10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def partition_cells(name: str) -> dict[str, str | None]:
    """The columns that a partitioned table keeps in folder names, such as label=very%20good."""
    cells = {}
    for folder in name.split("/")[:-1]:
        column, equals, value = folder.partition("=")
        if equals:
            cells[unquote(column)] = None if value == NO_PARTITION_VALUE else unquote(value)
    return cells


def _split_in(name: str) -> str:
    """The split in a part's path, or "". A name that says nothing else, such as `train`, counts
    before one like `reviews_train`, and an inner name before an outer one."""
    stem = re.sub(r"\.[^./]+(\.(gz|bz2|zst|lz4|xz|zip))?$", "", name.casefold())
    mentioned = ""
    for step in reversed(stem.split("/")):
        words = set(re.findall(r"[^\W\d_]+", step)) - _SHARD_WORDS
        splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        if len(splits) != 1 or "=" in step:
            continue
        if len(words) == 1:
            return splits.pop()
        mentioned = mentioned or splits.pop()
    return mentioned


def named_splits(names: Sequence[str]) -> dict[str, str]:
    """The split of each part that is named for one, if the names divide the table. They do not if
    all say the same, or if only `train` occurs: it may stand beside `bus`."""
    splits = {name: _split_in(name) for name in names}
    kinds = set(splits.values())
    if len(kinds) == 1 or kinds == {"train", ""}:
        return {}
    return {name: split for name, split in splits.items() if split}
