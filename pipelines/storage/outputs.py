"""Writing rows to JSON Lines, CSV or Parquet, a chunk at a time."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vistaray.models.errors import InputError
from vistaray.pipelines import storage

Chunks = Iterable[list[dict[str, Any]]]


def spreadsheet_safe(text: str) -> str:
    """A leading apostrophe makes spreadsheets show a cell that they would otherwise run."""
    formula = text.lstrip()[:1] in ("=", "+", "-", "@") or text[:1] in ("\t", "\r")
    return f"'{text}" if formula and not re.fullmatch(r"-\d+(\.\d+)?", text) else text


def _json_line(row: dict[str, Any]) -> bytes:
    return f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace")


def _jsonl(path: str, chunks: Chunks, schema: pa.Schema) -> None:
    with open(path, "wb") as file:
        for chunk in chunks:
            file.writelines(map(_json_line, chunk))


def _csv(path: str, chunks: Chunks, schema: pa.Schema) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, str):
            return spreadsheet_safe(value)
        return "" if value is None else json.dumps(value, ensure_ascii=False)

    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(schema.names)
        for chunk in chunks:
            writer.writerows([cell(row[name]) for name in schema.names] for row in chunk)


def _parquet(path: str, chunks: Chunks, schema: pa.Schema) -> None:
    with pq.ParquetWriter(path, schema) as writer:
        for chunk in chunks:
            writer.write_table(pa.Table.from_pylist(chunk, schema))


WRITERS = {".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet}


def writer_for(path: str) -> Callable[[Chunks, pa.Schema], None]:
    """Check the file's name now; write it, whole or not at all, later."""
    write = WRITERS.get(os.path.splitext(path)[1].lower())
    if write is None:
        raise InputError(f"--output {path} must end in one of {', '.join(WRITERS)}.")

    def publish(chunks: Chunks, schema: pa.Schema) -> None:
        with storage.publishing(path) as draft:
            write(draft, chunks, schema)

    return publish


def write_new_table(path: str, rows: Iterable[dict[str, Any]]) -> None:
    """As JSON Lines. A table that is there already must be this very one."""
    content = b"".join(map(_json_line, rows))
    if not storage.is_file(path):
        storage.write_bytes(path, content)
    elif storage.read_bytes(path) != content:
        raise InputError(
            f"{path} already holds another table, which would be lost. Move or delete it, or "
            "choose another destination."
        )


def _real(path: str) -> str:
    return path if storage.is_s3(path) else os.path.realpath(path)


def output_apart_from(table: object, path: str | os.PathLike[str], option: str) -> str:
    """The absolute path for an output, unless it would replace or join the input `table`."""
    output = storage.output_path(path, option, spare=table)
    if not isinstance(table, str | os.PathLike):
        return output
    folder = storage.absolute(table)
    inside = _real(output).startswith(f"{_real(folder)}/")
    # A part may also be a link to a file that lies elsewhere.
    if inside or any(_real(part.path) == _real(output) for part in storage.listing(folder)):
        raise InputError(
            f"{option} {path} is in the input folder, where it would replace a part of the table "
            "or be read as one. Choose a place outside it."
        )
    return output
