"""Running a stored model over a user's table."""

from collections.abc import Iterator, Sequence
from typing import Any

from vistaray.models.errors import InputError
from vistaray.pipelines.inference.stream import answers_for
from vistaray.pipelines.inputs.tables import (
    Reading,
    Row,
    read_rows,
    stream_rows,
    table_name,
)
from vistaray.pipelines.recipes.base import Recipe
from vistaray.pipelines.recipes.predictor import Answers, Predictor


def table_answers(
    predictor: Predictor, table: Any, reading: Reading, store: str | None, *also: str
) -> Iterator[Answers]:
    columns = predictor.bundle.recipe.roles.to_predict(reading, also)
    return answers_for(
        predictor, lambda: stream_rows(table, columns, reading.encoding), reading, store
    )


def rows_to_score(recipe: Recipe, table: Any, reading: Reading, test_only: bool) -> list[Row]:
    rows = read_rows(table, recipe.roles.to_score(reading), reading.encoding)
    if test_only and any(row.split for row in rows):
        rows = [row for row in rows if row.split == "test"]
        if not rows:
            raise InputError(
                f"{table_name(table)} has a split column but no test rows. "
                "Drop it to score all rows."
            )
    return recipe.rows_to_score(rows)


def all_answers(predictor: Predictor, rows: Sequence[Row], reading: Reading, store: str) -> Answers:
    parts = []
    for answers in answers_for(predictor, lambda: rows, reading, store):
        answers.arrays.pop("embedding", None)  # no score reads it
        parts.append(answers)
    return Answers.joined(parts)
