"""A user's table as checked rows."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vistaray.models.errors import InputError, suggest
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.columns import NO_COLUMN, PHOTO_ROLES, Columns
from vistaray.pipelines.inputs.records import COMPRESSION, is_path, records

ROLES = ("id", "text", "label", "photos", "group", "split", "photo", "tags", "labels")
LINK_ROLES = ("source", "target")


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


def table_name(source: Any) -> str:
    return os.path.basename(storage.absolute(source)) if is_path(source) else "table"


def table_stem(source: Any) -> str:
    return os.path.splitext(COMPRESSION.sub("", table_name(source)))[0]


def _folder(source: Any) -> str:
    """What relative photo paths start from: the folder that holds the table, or its parts."""
    return os.path.dirname(storage.absolute(source)) if is_path(source) else os.getcwd()


def _locator(source: Any) -> Callable[[Any], tuple[str, ...]]:
    folders = [_folder(source)]
    if is_path(source) and not storage.is_file(path := storage.absolute(source)):
        folders.append(path)

    def locate(cell: Any) -> tuple[str, ...]:
        # A folder of parts may hold its photos too. The first photo that exists settles which.
        if len(folders) > 1:
            for folder in reversed(folders):
                if any(map(storage.is_file, cells.addresses(cell, folder))):
                    folders[:] = [folder]
                    break
        return cells.addresses(cell, folders[0])

    return locate


def stream_rows(
    source: Any, columns: Columns, encoding: str | None = None, photos: Any = None
) -> Iterator[Row]:
    """`photos` replaces the parser of photo cells, which otherwise takes them for addresses."""
    photos = photos or _locator(source)
    parsers: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "id": ("id", cells.string),
        "text": ("text", cells.text),
        "photos": ("photos", photos),
        "photo": ("photos", photos),
        "label": ("labels", lambda cell: (name,) if (name := cells.label(cell)) else ()),
        "labels": ("labels", cells.labels),
        "tags": ("tags", cells.tags),
        "split": ("split", cells.split),
        "group": ("group", cells.label),
    }
    for number, (where, record) in enumerate(records(source, columns, encoding)):
        row = Row(where, "")
        for role, cell in record.items():
            attribute, parse = parsers[role]
            try:
                setattr(row, attribute, parse(cell))
            except (ValueError, SyntaxError) as error:
                raise InputError(f"{where}: {columns.names.get(role, role)} {error}.") from None
        if "photo" in record and len(row.photos) > 1:
            raise InputError(
                f"{where}: photo holds {len(row.photos)} photos. Give each its own row."
            )
        if not row.id:
            row.id = str(number)
            row.numbered = True
        yield row


def read_rows(source: Any, columns: Columns, encoding: str | None = None) -> list[Row]:
    rows = list(stream_rows(source, columns, encoding))
    if not rows:
        raise InputError(f"{table_name(source)} has no rows.")
    _divide_on_spaces(rows)
    return rows


def _divide_on_spaces(rows: Sequence[Row]) -> None:
    """Read "sky sea" as two names if the whole column is written so; "wine glass" stays one."""
    for attribute in ("tags", "labels"):
        values = [getattr(row, attribute) for row in rows]
        if any(len(names) > 1 for names in values) or any(row.text for row in rows):
            continue
        whole = Counter(names[0] for names in values if names)
        words = {word for name in whole for word in name.split()}
        spaced = sum(count for name, count in whole.items() if " " in name)
        if len(whole) > len(words) or (attribute == "tags" and 2 * spaced > whole.total()):
            for row, names in zip(rows, values, strict=True):
                setattr(row, attribute, tuple(dict.fromkeys(" ".join(names).split())))


def label_names(rows: Iterable[Row]) -> list[str]:
    """Each label once, in its commonest spelling. Numbers are sorted by value."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(name for row in rows for name in row.labels).most_common():
        spellings.setdefault(name.casefold(), name)
    names = list(spellings.values())
    return sorted(names, key=float) if are_numbers(names) else sorted(names, key=str.casefold)


def are_numbers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names)


def positions_by_id(rows: Sequence[Row], why: str) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, row in enumerate(rows):
        if (first := positions.setdefault(row.id, position)) != position:
            raise InputError(f"{row.where}: id {row.id!r} is also at {rows[first].where}. {why}")
    return positions
