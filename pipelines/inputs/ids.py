"""Making sure that links mean row numbers, before row numbers stand in for missing ids."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.columns import NO_COLUMN, SPARE
from vistaray.pipelines.inputs.records import records
from vistaray.pipelines.inputs.tables import LINK_ROLES, Reading, Row, table_name
from vistaray.pipelines.runtime.console import note

MOSTLY_DIFFERENT = 0.9  # a column of ids has at least this many different values a row


def _linked_ids(links: Any, reading: Reading) -> set[str]:
    ids: set[str] = set()
    for _, record in records(links, reading.roles(LINK_ROLES), reading.encoding):
        with suppress(ValueError):  # reading the links themselves reports it
            ids.update(map(cells.string, record.values()))
    return ids - {""}


def _id_column(table: Any, reading: Reading, linked: set[str]) -> str | None:
    """The unread column that holds the most of the linked ids, if one looks like ids at all."""
    columns = replace(reading.roles(["photo"], ["id"]), spare_without="id")
    values: dict[str, set[str]] = defaultdict(set)
    differs_from_row_numbers = set()
    count = 0
    for number, (_, record) in enumerate(records(table, columns, reading.encoding)):
        count += bool(record)
        for key, cell in record.items():
            if key.startswith(SPARE) and isinstance(cell, str | int | float):
                values[key].add(cells.string(cell))
                if cells.string(cell) != str(number):
                    differs_from_row_numbers.add(key)
    shared = {
        key: len(held & linked)
        for key, held in values.items()
        if key in differs_from_row_numbers and len(held) >= MOSTLY_DIFFERENT * count
    }
    best = max(shared, key=shared.__getitem__, default=None)
    return best.removeprefix(SPARE) if best and 2 * shared[best] >= len(linked) else None


def check_links(table: Any, links: Any, rows: Sequence[Row], reading: Reading) -> None:
    """Refuse links that name rows by some other id than the row numbers that those rows got."""
    numbered = [row for row in rows if row.numbered]
    if not numbered or reading.roles(()).declined("id"):
        return
    linked = _linked_ids(links, reading)
    if len(numbered) < len(rows):
        for row in numbered:
            if row.id in linked:
                raise InputError(
                    f"{row.where} has no id, so it would take the links of id {row.id}, which is "
                    "its row number. Fill in its id."
                )
        return
    unnamed = f"{table_name(table)} has no ids, so links would join its rows by number, from 0"
    if name := _id_column(table, reading, linked):
        raise InputError(
            f"{unnamed}, but they match its column {name!r}. Give --column id={name}, "
            f"or --column id={NO_COLUMN} if row numbers are meant."
        )
    last = max(int(row.id) for row in rows)
    if beyond := sorted(linked - {str(number) for number in range(last + 1)}):
        raise InputError(
            f"{unnamed}, and there is no row {beyond[0]!r}. Name the ids with --column id=NAME, "
            f"or give --column id={NO_COLUMN} if row numbers are meant."
        )
    note(f"{unnamed}.")
