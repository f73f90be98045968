"""Labels and tags as numbers."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np

from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inputs import cells, names
from vistaray.pipelines.inputs.tables import Row, are_numbers, label_names
from vistaray.pipelines.runtime.console import note

MAX_CLASSES = 1000
NO_NUMBER = {null.casefold() for null in cells.NULLS} | {"-", "?"}
ODD_LABELS = 0.05  # a column is one of numbers if at most this share of its labels are words


def _words_among_numbers(rows: Sequence[Row]) -> list[Row] | None:
    """The few rows whose label is a word, or None if the labels are not numbers to begin with."""
    filled = [row for row in rows if row.labels[0].casefold() not in NO_NUMBER]
    words = {name for name in {row.labels[0] for row in filled} if not are_numbers([name])}
    odd = [row for row in filled if row.labels[0] in words]
    return odd if len(odd) <= ODD_LABELS * len(filled) else None


def labelled(rows: Sequence[Row]) -> list[Row]:
    """Without the rows that have no label. Among numbers, NA is none; nor is a value that only
    rows without text or photos have, such as a spreadsheet's total."""
    reviews = [row for row in rows if row.labels and (row.text or row.photos)]
    real = {row.labels[0].casefold() for row in reviews}
    odd = _words_among_numbers(reviews)
    if odd is not None:
        real -= NO_NUMBER
    if odd:
        note(
            f"{len(odd):,} label(s) are not numbers as the others are, such as "
            f"{odd[0].labels[0]!r} at {odd[0].where}. Each is a class, so the labels are no scale."
        )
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
    # A model of 0.1.0 may have a class such as 4.50, which a table now gives as 4.5.
    numbers = {cells.class_name(name).casefold(): number for number, name in enumerate(classes)}
    numbers |= {name.casefold(): number for number, name in enumerate(classes)}
    given = [row.labels[0].casefold() for row in rows]
    lacking = dict.fromkeys(name for name in given if name not in numbers)
    numbers |= {name: number for number, name in enumerate(lacking, len(classes))}
    labels = np.array([numbers[name] for name in given])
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
    """Unknown tags are dropped."""
    numbers = names.numbers_by_tag(tags)
    has_phrases = any(" " in tag for tag in tags)

    def known(row: Row) -> list[int]:
        cell = row.written_tags or names.Written(row.tags, "")
        found = names.known_tags(cell, numbers, has_phrases)
        return list(dict.fromkeys(numbers[tag] for tag in found))

    return Ragged.of(map(known, rows))


def labels_of(row: Row, known: Collection[str]) -> tuple[str, ...]:
    """A row's labels in lower case, divided as the `known` ones suggest, and unknown ones too."""
    labels = row.labels
    cell = row.written_labels
    if cell and cell.is_one_phrase:
        words = names.words_in(cell, are_tags=False)
        if cell.items[0].casefold() in known:
            labels = cell.items
        elif all(word.casefold() in known for word in words):
            labels = words
    return tuple(dict.fromkeys(name.casefold() for name in labels))
