"""A table in any format, as a stream of records whose cells are still as they were saved."""

import csv
import io
import json
import lzma
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.columns import Columns

Record = tuple[str, dict[str, Any]]  # where it stands, for messages, and its cells by role

DELIMITED, JSON = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson", ".json")
FORMATS = (*DELIMITED, *JSON, ".parquet", ".pq")
COMPRESSION = re.compile(r"\.(gz|bz2|zst|lz4|xz|zip)$")
HEADER_WITHIN_LINES = 30
MAX_LINE_CHARACTERS = 16_000_000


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


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{name}, line {number} is over {MAX_LINE_CHARACTERS:,} characters.")
        yield line.removeprefix("\ufeff") if number == 1 else line


def _delimited(text: IO[str], name: str, columns: Columns) -> Iterator[Record]:
    lines = _lines(text, name)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    # The header is the first line that, split by some delimiter, names the columns we need.
    marks = "\t,;|" if _format(name) == ".tsv" else ",;\t|"
    guesses = [
        (skipped, mark, next(csv.reader([line[:100_000]], delimiter=mark, skipinitialspace=True)))
        for skipped, line in enumerate(top)
        for mark in marks
        if line.strip()
    ]
    if not guesses:
        return
    fitting = [guess for guess in guesses if not columns.missing(columns.find(guess[2], name))]
    skipped, mark, header = fitting[0] if fitting else max(guesses[:4], key=lambda g: len(g[2]))
    places = {role: header.index(cell) for role, cell in columns.require(header, name).items()}
    named = max(place for place, cell in enumerate(header) if cell.strip()) + 1

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    body = chain(top[skipped + 1 :], lines)
    reader = csv.reader(body, delimiter=mark, strict=True, skipinitialspace=True)
    start = skipped + 2
    try:
        for cells in reader:
            where, start = f"{name}, line {start}", skipped + 2 + reader.line_num
            if not "".join(cells).strip() or cells == header:
                continue
            if len(cells) < named or "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{where} has {len(cells)} cells, but the header has {named}. "
                    f"Put quotes around any cell that holds {mark!r} or a line break."
                )
            yield where, {role: cells[place] for role, place in places.items()}
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start} has a stray quote ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from None


def _objects(items: Iterable[tuple[str, Any]], name: str, columns: Columns) -> Iterator[Record]:
    """Objects need not share their keys, so a column is missing only if none has it."""
    layouts: dict[tuple[str, ...], dict[str, Any]] = {}
    for where, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{where} is not a JSON object with one key for each column.")
        if (keys := tuple(item)) not in layouts:
            layouts[keys] = columns.find(keys, where)
        if item:
            yield where, {role: item[key] for role, key in layouts[keys].items()}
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


def _arrow(batches: Iterable[Any], found: dict[str, Any], name: str) -> Iterator[Record]:
    cells = ([batch[column].to_pylist() for column in found.values()] for batch in batches)
    return _numbered(chain.from_iterable(zip(*part, strict=True) for part in cells), found, name)


def _file(path: str, name: str, columns: Columns, encoding: str | None) -> Iterator[Record]:
    kind = _format(path)
    if kind not in FORMATS and not path.lower().endswith(".zip"):
        raise InputError(f"{name} is not a table. Use CSV, TSV, JSON Lines, JSON or Parquet.")
    try:
        with storage.local(path) as copy, _open(copy) as stream:
            kind = kind if kind in FORMATS else _format(stream.name)
            if kind in (".parquet", ".pq"):
                file = pq.ParquetFile(
                    pa.py_buffer(stream.read()) if COMPRESSION.search(path) else copy
                )
                found = columns.require(file.schema_arrow.names, name)
                yield from _arrow(file.iter_batches(4096, columns=[*found.values()]), found, name)
                return
            text = io.TextIOWrapper(stream, encoding or "utf-8", newline="")
            if kind in DELIMITED:
                yield from _delimited(text, name, columns)
            else:
                parse = _json if kind == ".json" else _json_lines
                yield from _objects(parse(text, name), name, columns)
    except UnicodeError:
        raise InputError(
            f"{name} is not {encoding or 'UTF-8'} text. Name its encoding, such as "
            "--encoding cp1252, utf-16 or gb18030, or save it as UTF-8."
        ) from None
    except LookupError:
        raise InputError(f"--encoding {encoding} is not an encoding that Python knows.") from None
    except (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, lzma.LZMAError) as error:
        raise InputError(f"{name} cannot be read: {error}") from None


def _parts(folder: str, columns: Columns, encoding: str | None) -> Iterator[Record]:
    names = [entry.path.removeprefix(f"{folder}/") for entry in storage.listing(folder)]
    names = [
        name for name in names if _format(name) in FORMATS and not re.search(r"(^|/)[._]", name)
    ]
    if not names:
        raise InputError(f"{folder} is not a table, or a folder that holds parts of one.")
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    for name in names:
        # Partitioned tables keep some columns in folder names, such as split=train.
        partitions = dict(part.split("=", 1) for part in name.split("/")[:-1] if "=" in part)
        given = {role: partitions[key] for role, key in columns.find(partitions, name).items()}
        rest = [
            [r for r in roles if r not in given] for roles in (columns.required, columns.optional)
        ]
        inside = replace(columns, required=rest[0], optional=rest[1])
        for where, cells in _file(f"{folder}/{name}", name, inside, encoding):
            yield where, cells | given


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def records(source: Any, columns: Columns, encoding: str | None = None) -> Iterator[Record]:
    """The rows of a file, a folder of parts, a pandas or Arrow table, or a list of dicts."""
    if is_path(source):
        path = storage.absolute(source)
        if storage.is_file(path):
            return _file(path, os.path.basename(path), columns, encoding)
        if not storage.is_s3(path) and not os.path.isdir(path):
            raise InputError(f"{os.fspath(source)} does not exist.")
        return _parts(path, columns, encoding)
    if isinstance(source, list):
        items = ((f"row {number}", item) for number, item in enumerate(source, 1))
        return _objects(items, "The table", columns)
    if isinstance(source, pa.Table):
        found = columns.require(source.column_names, "The table")
        return _arrow(source.to_batches(4096), found, "table")
    if not hasattr(source, "iloc"):
        raise InputError(f"A table is a path, or a pandas or Arrow table, not {type(source)}.")
    found = columns.require(source.columns, "The table")
    series = [
        source[name].astype(object).where(source[name].notna(), None) for name in found.values()
    ]
    return _numbered(zip(*series, strict=True), found, "table")
