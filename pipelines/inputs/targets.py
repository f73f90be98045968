"""Labels and tags as numbers."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inputs.tables import Row, are_numbers, label_names
from vistaray.pipelines.runtime.console import note

MAX_CLASSES = 1000
NO_NUMBER = {"na", "n/a", "nan", "null", "none", "-", "?"}


def labelled(rows: Sequence[Row]) -> list[Row]:
    """Without the rows that have no label. Among numbers, NA is none; nor is a value that only
    rows without text or photos have, such as a spreadsheet's total."""
    real = {row.labels[0].casefold() for row in rows if row.labels and (row.text or row.photos)}
    if are_numbers(real - NO_NUMBER):
        real -= NO_NUMBER
    usable = [bool(row.labels) and row.labels[0].casefold() in real for row in rows]
    if not real:
        raise InputError(
            "No row has both a label and some text or a photo. "
            "Map other column names with --column."
        )
    if not all(usable):
        first = rows[usable.index(False)].where
        note(f"Left out {usable.count(False):,} row(s) without a label, such as {first}.")
    return list(compress(rows, usable))


def classes_of(train: Sequence[Row]) -> list[str]:
    classes = label_names(train)
    if len(classes) < 2:
        raise InputError(
            f"Every training row has the label {classes[0]!r}. At least two classes are needed."
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The label column has {len(classes):,} different values; the limit is {MAX_CLASSES:,}."
        )
    return classes


def class_numbers(rows: Sequence[Row], classes: Sequence[str]) -> np.ndarray:
    """A class that the model lacks is numbered past the last, so it always counts as a miss."""
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    labels = np.array([numbers.setdefault(row.labels[0].casefold(), len(numbers)) for row in rows])
    if (unknown := labels >= len(classes)).any():
        row = rows[int(unknown.argmax())]
        note(
            f"{unknown.sum():,} row(s) have a class that training never saw, such as "
            f"{row.labels[0]!r} at {row.where}. They count as mistakes."
        )
    return labels


def common_tags(train: Sequence[Row], most: int) -> list[str]:
    counts = Counter(tag for row in train for tag in row.tags)
    if not counts:
        raise InputError(
            "No training row has a tag. Name the column that does with --column tags=NAME."
        )
    return sorted(counts, key=lambda tag: (-counts[tag], tag))[:most]


def tag_numbers(rows: Sequence[Row], tags: Sequence[str]) -> Ragged:
    """Unknown tags are dropped, but a lone unknown one such as "sky sea" counts as its words."""
    numbers = {tag: number for number, tag in enumerate(tags)}

    def known(row: Row) -> list[int]:
        names = row.tags
        if len(names) == 1 and names[0] not in numbers:
            names = tuple(dict.fromkeys(names[0].split()))
        return [numbers[name] for name in names if name in numbers]

    return Ragged.of(map(known, rows))


def label_numbers(rows: Sequence[Row], labels: Sequence[str]) -> Ragged:
    numbers = {name.casefold(): number for number, name in enumerate(labels)}
    folded = (dict.fromkeys(name.casefold() for name in row.labels) for row in rows)
    return Ragged.of([numbers[name] for name in names if name in numbers] for names in folded)
