"""A table in any format, as a stream of records whose cells are still as they were saved."""

import io
import json
import lzma
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeGuard

import pyarrow as pa
import pyarrow.parquet as pq

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import parts
from vistaray.pipelines.inputs.columns import NO_COLUMN, SPARE, Columns, Record
from vistaray.pipelines.inputs.delimited import MAX_LINE_CHARACTERS, delimited_records

if TYPE_CHECKING:
    import pandas as pd

# A file, a folder of parts, or a table in memory.
Table: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | pa.Table | list[dict[str, Any]]"

DELIMITED = (".csv", ".tsv", ".txt")
JSON = (".jsonl", ".ndjson", ".json")
PARQUET = (".parquet", ".pq")
FORMATS = (*DELIMITED, *JSON, *PARQUET)
COMPRESSION = re.compile(r"\.(gz|bz2|zst|lz4|xz|zip)$")
ARROW_BATCH_ROWS = 4096


def _format(path: str) -> str:
    return os.path.splitext(COMPRESSION.sub("", path.lower()))[1]


def _open(path: str) -> IO[bytes]:
    if path.lower().endswith(".xz"):
        return lzma.open(path)
    if path.lower().endswith(".zip"):
        archive = zipfile.ZipFile(path)
        names = [name for name in archive.namelist() if _format(name) in FORMATS]
        names = [name for name in names if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise zipfile.BadZipFile(f"it holds {len(names)} tables, not one")
        return archive.open(names[0])
    return pa.input_stream(path)


def _text(path: str, encoding: str | None) -> IO[str]:
    return io.TextIOWrapper(_open(path), encoding or "utf-8", newline="")


def _lines(text: IO[str], name: str) -> Iterator[str]:
    """Closes `text` at the end."""
    with text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{name}, line {number} is over {MAX_LINE_CHARACTERS:,} characters."
                )
            yield line.removeprefix("\ufeff") if number == 1 else line


def _without_empty_end(rows: Iterable[Record]) -> Iterator[Record]:
    """An empty row keeps its place among the others. Spreadsheets leave many after the last."""
    waiting = []
    for where, cells in rows:
        waiting.append((where, cells))
        if cells:
            yield from waiting
            waiting.clear()


def _objects(items: Iterable[tuple[str, Any]], name: str, columns: Columns) -> Iterator[Record]:
    """Objects need not share their keys, so a column is missing only if none has it."""
    layouts: dict[tuple[str, ...], dict[str, Any]] = {}
    for where, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{where} is not a JSON object with one key for each column.")
        if (keys := tuple(item)) not in layouts:
            layouts[keys] = columns.find(keys, where)
        cells = {role: item[key] for role, key in layouts[keys].items()}
        # A row that has only unread keys is not an empty one.
        yield where, cells if cells or not item else {SPARE: None}
    if layouts:
        columns.require(dict.fromkeys(chain.from_iterable(layouts)), name)


def _json_lines(text: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(text, name), 1):
        try:
            if line.strip():
                yield f"{name}, line {number}", json.loads(line.lstrip("\ufeff"))
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            hint = " If the file is one array, name it .json." if line.startswith("[") else ""
            raise InputError(f"{name}, line {number} is not JSON: {reason}.{hint}") from None


def _json(text: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    with text:
        content = text.read().removeprefix("\ufeff")
    if not content.lstrip().startswith("["):
        return _json_lines(io.StringIO(content), name)  # often saved under this name
    try:
        return ((f"{name}, row {n}", item) for n, item in enumerate(json.loads(content), 1))
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno} is not JSON: {error.msg}.") from None


def _numbered(rows: Iterable[Sequence[Any]], roles: Iterable[str], name: str) -> Iterator[Record]:
    for number, cells in enumerate(rows, 1):
        yield f"{name}, row {number}", dict(zip(roles, cells, strict=True))


def _arrow_columns(schema: pa.Schema, columns: Columns, name: str) -> dict[str, str]:
    """Of the spare columns, only those that could hold ids or photos. Vectors are slow to read."""

    def could_matter(kind: pa.DataType) -> bool:
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return is_number or "string" in str(kind) or "binary" in str(kind)

    return {
        role: column
        for role, column in columns.require(schema.names, name).items()
        if not role.startswith(SPARE) or could_matter(schema.field(column).type)
    }


def _arrow(batches: Iterable[pa.RecordBatch], found: dict[str, str], name: str) -> Iterator[Record]:
    def rows() -> Iterator[Sequence[Any]]:
        for batch in batches:
            yield from zip(*(batch[column].to_pylist() for column in found.values()), strict=True)

    return _numbered(rows(), found, name)


def _parquet(path: str, name: str, columns: Columns) -> Iterator[Record]:
    content = path
    if COMPRESSION.search(path.lower()):  # Parquet is read from its end, which a stream cannot do
        with _open(path) as stream:
            content = pa.py_buffer(stream.read())
    file = pq.ParquetFile(content)
    found = _arrow_columns(file.schema_arrow, columns, name)
    return _arrow(file.iter_batches(ARROW_BATCH_ROWS, columns=[*found.values()]), found, name)


def _local_file(path: str, name: str, columns: Columns, encoding: str | None) -> Iterator[Record]:
    kind = _format(path)
    if kind not in FORMATS:  # an archive, so the name of the file inside tells
        with _open(path) as stream:
            kind = _format(stream.name)
    if kind in PARQUET:
        return _parquet(path, name, columns)
    if kind in DELIMITED:
        usual = "\t" if kind == ".tsv" else ","
        return delimited_records(lambda: _lines(_text(path, encoding), name), name, columns, usual)
    parse = _json if kind == ".json" else _json_lines
    return _objects(parse(_text(path, encoding), name), name, columns)


def _file(path: str, name: str, columns: Columns, encoding: str | None) -> Iterator[Record]:
    if _format(path) not in FORMATS and not path.lower().endswith(".zip"):
        raise InputError(f"{name} is not a table. Use CSV, TSV, JSON Lines, JSON or Parquet.")
    try:
        with storage.local(path) as copy:
            yield from _without_empty_end(_local_file(copy, name, columns, encoding))
    except UnicodeError:
        raise InputError(
            f"{name} is not {encoding or 'UTF-8'} text. Name its encoding, such as "
            "--encoding cp1252, utf-16 or gb18030, or save it as UTF-8."
        ) from None
    except LookupError:
        raise InputError(f"--encoding {encoding} is not an encoding that Python knows.") from None
    except (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, lzma.LZMAError) as error:
        raise InputError(f"{name} cannot be read: {error}") from None


def _part_names(folder: str) -> list[str]:
    names = []
    for entry in storage.listing(folder):
        name = entry.path.removeprefix(f"{folder}/")
        hidden = re.search(r"(^|/)[._]", name)
        if _format(name) in FORMATS and not hidden:
            names.append(name)
    if not names:
        raise InputError(f"{folder} is not a table, or a folder that holds parts of one.")
    return parts.in_order(names)


def _folder(folder: str, columns: Columns, encoding: str | None) -> Iterator[Record]:
    names = _part_names(folder)
    splits = parts.named_splits(names) if columns.reads("split") else {}
    for name in names:
        partition = parts.partition_cells(name)
        found = replace(columns, spare_without="").find(partition, name)
        given = {role: partition[column] for role, column in found.items()}
        for where, cells in _file(f"{folder}/{name}", name, columns.without(given), encoding):
            cells = cells and cells | given  # an empty row stays so
            if cells and splits and cells.get("split") in (None, ""):  # a split column comes first
                if name not in splits:
                    raise InputError(
                        f"{name} is named for no split, though {next(iter(splits))} is. Rename or "
                        f"move it, or pool all the parts with --column split={NO_COLUMN}."
                    )
                cells["split"] = splits[name]
            yield where, cells


def _frame(frame: "pd.DataFrame", columns: Columns) -> Iterator[Record]:
    found = columns.require(frame.columns, "The table")
    series = [
        frame[name].astype(object).where(frame[name].notna(), None) for name in found.values()
    ]
    return _numbered(zip(*series, strict=True), found, "table")


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike)


def records(source: Table, columns: Columns, encoding: str | None = None) -> Iterator[Record]:
    """Each row's cells. An empty row has none."""
    if is_path(source):
        path = storage.absolute(source)
        if storage.is_file(path):
            return _file(path, os.path.basename(path), columns, encoding)
        if not storage.is_s3(path) and not os.path.isdir(path):
            raise InputError(f"{os.fspath(source)} does not exist.")
        return _folder(path, columns, encoding)
    if isinstance(source, list):
        items = ((f"row {number}", item) for number, item in enumerate(source, 1))
        return _objects(items, "The table", columns)
    if isinstance(source, pa.Table):
        found = _arrow_columns(source.schema, columns, "The table")
        return _arrow(source.to_batches(ARROW_BATCH_ROWS), found, "table")
    if not hasattr(source, "iloc"):
        raise InputError(f"A table is a path, or a pandas or Arrow table, not {type(source)}.")
    return _frame(source, columns)
