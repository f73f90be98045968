"""A user's table as checked rows."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import numpy as np

from vistaray.models.errors import InputError, suggest
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import cells, names
from vistaray.pipelines.inputs.columns import (
    NO_COLUMN,
    PHOTO_ROLES,
    Columns,
    MissingColumnError,
    Record,
)
from vistaray.pipelines.inputs.records import COMPRESSION, Table, is_path, records
from vistaray.pipelines.inputs.unmapped import ENOUGH_CELLS, UnmappedPhotos
from vistaray.pipelines.runtime.console import note

ROLES = ("id", "text", "label", "photos", "group", "split", "photo", "tags", "labels")
LINK_ROLES = ("source", "target")
PhotoParser = Callable[[Any], tuple[Any, ...]]  # from a cell to its photos


@dataclass(slots=True)
class Row:
    where: str
    id: str
    text: str = ""
    photos: tuple[Any, ...] = ()  # addresses; or, in a request, the files' bytes
    labels: tuple[str, ...] = ()  # a review has at most one
    tags: tuple[str, ...] = ()
    split: str = ""
    group: str = ""
    numbered: bool = False  # the table gave it no id, so `id` is its number from 0
    marked_up: str = ""  # the text before its HTML was taken out, if it had any
    # The cells behind `tags` and `labels`, which a model may divide in another way.
    written_tags: names.Written | None = None
    written_labels: names.Written | None = None


@dataclass(frozen=True)
class Reading:
    """The user's choices on how tables and their photos are read."""

    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    allow_private_urls: bool = False
    max_unreadable: float = 0.1
    # The `columns` that a model was trained with. Each is used if the table has such a column and
    # `columns` names no other; else the role's ordinary name is.
    remembered: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for role in self.columns:
            if role not in (known := (*ROLES, *LINK_ROLES)):
                raise InputError(f"--column {role}: there is no such role. {suggest(role, known)}")
        if not 0 <= self.max_unreadable <= 1:
            raise InputError("--max-unreadable is a share of the photos, from 0 to 1.")

    def for_model(self, remembered: Mapping[str, str], reads_photos: bool) -> "Reading":
        """As a trained model reads a table. One of text alone does not look for photos."""
        columns = dict(self.columns)
        if not reads_photos:
            columns |= dict.fromkeys(PHOTO_ROLES, NO_COLUMN)
        return replace(self, columns=columns, remembered=remembered)

    def roles(self, required: Sequence[str], optional: Sequence[str] = ()) -> Columns:
        optional = [role for role in optional if role not in required]
        return Columns(required, optional, self.columns, self.remembered)


@dataclass(frozen=True)
class Roles:
    """The columns that one kind of model reads."""

    needed: str  # the input that it cannot do without
    more_inputs: tuple[str, ...]
    target: str  # what it learns to predict
    others: tuple[str, ...]  # read only to train and to score
    shown: tuple[str, ...] = ()  # those of them that its page shows

    def to_train(self, reading: Reading, link_by: str | None = None) -> Columns:
        required = [self.needed, self.target]
        if link_by:
            required.append("group")
            reading = replace(reading, columns={**reading.columns, "group": link_by})
        return reading.roles(required, ["id", *self.more_inputs, *self.others])

    def to_score(self, reading: Reading) -> Columns:
        """A target that is also an input, as tags are, may be absent."""
        if self.target not in self.more_inputs:
            return self.to_train(reading)
        return reading.roles([self.needed], ["id", *self.more_inputs, *self.others])

    def to_predict(self, reading: Reading, also: Sequence[str] = ()) -> Columns:
        """Prediction reads no other column, so a fault in one does not stop it."""
        return reading.roles([self.needed], ["id", *self.more_inputs, *also])


def table_name(source: Table) -> str:
    return os.path.basename(storage.absolute(source)) if is_path(source) else "table"


def table_stem(source: Table) -> str:
    return os.path.splitext(COMPRESSION.sub("", table_name(source)))[0]


def _photo_folders(source: Table) -> list[str]:
    """What relative photo paths may start from: the folder that holds the table, or its parts."""
    if not is_path(source):
        return [os.getcwd()]
    path = storage.absolute(source)
    return [os.path.dirname(path)] if storage.is_file(path) else [os.path.dirname(path), path]


def _locator(source: Table) -> PhotoParser:
    folders = _photo_folders(source)

    def locate(cell: Any) -> tuple[str, ...]:
        # A folder of parts may hold its photos too. The first photo that exists settles which.
        if len(folders) > 1:
            for folder in reversed(folders):
                if any(map(storage.is_file, cells.addresses(cell, folder))):
                    folders[:] = [folder]
                    break
        return cells.addresses(cell, folders[0])

    return locate


def _without_nulls(cell: Any) -> Any:
    """A photo cell in which NA and its kin are gone."""
    if isinstance(cell, list | tuple | np.ndarray):
        return [item for item in cell if not cells.is_no_photo(item)]
    return None if cells.is_no_photo(cell) else cell


def _fill(row: Row, role: str, cell: Any, photos: PhotoParser) -> None:
    match role:
        case "id":
            row.id = cells.string(cell)
        case "text":
            written = cells.text(cell)
            row.text = cells.prose(written)
            row.marked_up = "" if written == row.text else written
        case "photo" | "photos":
            row.photos = photos(_without_nulls(cell))
            if role == "photo" and len(row.photos) > 1:
                raise ValueError(f"holds {len(row.photos)} photos. Give each its own row")
        case "label":
            name = cells.class_name(cell)
            row.labels = (name,) if name else ()
        case "labels":
            row.written_labels = names.written_labels(cell)
            row.labels = row.written_labels.items
        case "tags":
            row.written_tags = names.written_tags(cell)
            row.tags = names.tags_in(row.written_tags)
        case "split":
            row.split = cells.split(cell)
        case "group":
            row.group = cells.label(cell)


def _photo_records(source: Table, columns: Columns, encoding: str | None) -> Iterator[Record]:
    """As `records`, but a table that has its photos under another name is refused, at its end."""
    role = next(filter(columns.reads, PHOTO_ROLES), None)
    if role is None or columns.named(role):
        yield from records(source, columns, encoding)
        return
    watcher = UnmappedPhotos(role, needed=role in columns.required)
    try:
        for where, record in records(source, replace(columns, spare_without=role), encoding):
            watcher.see(where, record)
            yield where, record
    except MissingColumnError as error:
        if error.role == role:  # look at the cells, to say which column it is
            anything = replace(columns, required=(), optional=[role], spare_without=role)
            with suppress(InputError):
                for where, record in islice(records(source, anything, encoding), ENOUGH_CELLS):
                    watcher.see(where, record)
            watcher.check()
        raise
    watcher.check()


def stream_rows(
    source: Table, columns: Columns, encoding: str | None = None, photos: PhotoParser | None = None
) -> Iterator[Row]:
    """Every row in its order, empty ones too. `photos` replaces the parser of photo cells, which
    otherwise takes them for addresses."""
    photos = photos or _locator(source)
    for number, (where, record) in enumerate(_photo_records(source, columns, encoding)):
        row = Row(where, "")
        for role, cell in record.items():
            try:
                _fill(row, role, cell, photos)
            except (ValueError, SyntaxError) as error:
                raise InputError(f"{where}: {columns.named(role) or role} {error}.") from None
        if not row.id:
            row.id = str(number)
            row.numbered = True
        yield row


def read_rows(source: Table, columns: Columns, encoding: str | None = None) -> list[Row]:
    """The rows to learn from, score or index. Those that hold nothing are left out."""
    rows = []
    empty = []
    for row in stream_rows(source, columns, encoding):
        if row.text or row.photos or row.labels or row.tags:
            rows.append(row)
        else:
            empty.append(row.where)
    if not rows:
        raise InputError(f"{table_name(source)} has no rows{' that are filled' if empty else ''}.")
    if empty:
        note(f"Left out {len(empty):,} empty row(s), such as {empty[0]}.")
    _divide_column(rows, "tags")
    _divide_column(rows, "labels")
    return rows


def _divide_column(rows: Sequence[Row], role: Literal["tags", "labels"]) -> None:
    """Divide the cells on spaces if the column is written so, and say how they were divided."""
    are_tags = role == "tags"
    rows = [row for row in rows if getattr(row, f"written_{role}")]
    column: list[names.Written] = [getattr(row, f"written_{role}") for row in rows]
    phrases = [place for place, cell in enumerate(column) if cell.is_one_phrase]
    hashtags = [place for place, cell in enumerate(column) if cell.text.startswith("#")]

    def say(place: int, how: str, remedy: str = "") -> None:
        example = f"{column[place].text[:60]!r} at {rows[place].where}"
        note(f"The {role} are {how}: {example} is {list(getattr(rows[place], role))[:8]}.{remedy}")

    if phrases and names.spaces_divide(column, are_tags):
        for row, divided in zip(rows, names.divided_on_spaces(column, are_tags), strict=True):
            if divided is not None:
                setattr(row, role, divided)
        say(phrases[0], "divided on spaces", ' Write a list to keep a phrase whole: ["a b"].')
    elif hashtags and are_tags:
        say(hashtags[0], "divided on each #, and on , ; and |")
    elif phrases:
        say(phrases[0], "divided on , ; and |, not on spaces")


def label_names(rows: Iterable[Row]) -> list[str]:
    """Each label once, in its commonest spelling. Numbers are sorted by value."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(name for row in rows for name in row.labels).most_common():
        spellings.setdefault(name.casefold(), name)
    labels = list(spellings.values())
    return sorted(labels, key=float) if are_numbers(labels) else sorted(labels, key=str.casefold)


def are_numbers(labels: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in labels)


def positions_by_id(rows: Sequence[Row], why: str) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, row in enumerate(rows):
        if (first := positions.setdefault(row.id, position)) != position:
            raise InputError(f"{row.where}: id {row.id!r} is also at {rows[first].where}. {why}")
    return positions
