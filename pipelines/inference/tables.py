"""Running a stored model over a user's table."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from vistaray.models.devices import best_device
from vistaray.models.errors import InputError
from vistaray.pipelines.inference.predictor import Answers, Predictor, predictor_for
from vistaray.pipelines.inference.stream import answers_for
from vistaray.pipelines.inputs import targets
from vistaray.pipelines.inputs.records import Columns
from vistaray.pipelines.inputs.tables import (
    Reading,
    Row,
    columns_for,
    read_rows,
    stream_rows,
    table_name,
)
from vistaray.pipelines.registry.models import load_bundle

# Prediction reads no other column, so a fault in one does not stop it.
INPUTS = {"vistanet": ("text", "photos", "id"), "dman": ("photo", "tags", "id")}


def open_model(model: str | os.PathLike[str], store: str, reading: Reading) -> Any:
    return predictor_for(load_bundle(model, store), best_device(), reading.allow_private_urls)


def table_answers(
    predictor: Predictor, table: Any, reading: Reading, store: str | None, *also: str
) -> Iterator[Answers]:
    needed, *optional = INPUTS[predictor.config.model]
    columns = Columns((needed,), (*optional, *also), reading.columns)
    return answers_for(
        predictor, lambda: stream_rows(table, columns, reading.encoding), reading, store
    )


def rows_to_score(model: str, table: Any, reading: Reading, test_only: bool) -> list[Row]:
    rows = read_rows(
        table, columns_for(model, reading, training=model == "vistanet"), reading.encoding
    )
    if test_only and any(row.split for row in rows):
        rows = [row for row in rows if row.split == "test"]
        if not rows:
            raise InputError(
                f"{table_name(table)} has a split column but no test rows. "
                "Drop it to score all rows."
            )
    return targets.labelled(rows) if model == "vistanet" else rows


def all_answers(predictor: Predictor, rows: Sequence[Row], reading: Reading, store: str) -> Answers:
    parts = []
    for answers in answers_for(predictor, lambda: rows, reading, store):
        answers.arrays.pop("embedding", None)  # no score reads it
        parts.append(answers)
    return Answers.joined(parts)
