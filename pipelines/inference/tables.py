"""Running a stored model over a user's table."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from vistaray.models.errors import InputError
from vistaray.pipelines.inference.stream import answers_for
from vistaray.pipelines.inputs.tables import Reading, Row, read_rows, stream_rows, table_name
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, Predictor
from vistaray.pipelines.runtime.console import note


def table_answers(
    predictor: Predictor, table: Any, reading: Reading, store: str | None, *also: str
) -> Iterator[Answers]:
    bundle = predictor.bundle
    columns = bundle.recipe.roles.to_predict(bundle.reading(reading), also)
    return answers_for(
        predictor, lambda: stream_rows(table, columns, reading.encoding), reading, store
    )


def rows_to_score(bundle: Bundle, table: Any, reading: Reading, test_only: bool) -> list[Row]:
    columns = bundle.recipe.roles.to_score(bundle.reading(reading))
    rows = read_rows(table, columns, reading.encoding)
    if test_only and any(row.split for row in rows):
        rows = [row for row in rows if row.split == "test"]
        if not rows:
            raise InputError(
                f"{table_name(table)} has a split column but no test rows. "
                "To score all rows that the model has not seen, add --column split=none."
            )
    return bundle.recipe.rows_to_score(rows)


def _all_answers(
    predictor: Predictor, rows: Sequence[Row], reading: Reading, store: str
) -> Answers:
    parts = []
    for answers in answers_for(predictor, lambda: rows, reading, store):
        answers.arrays.pop("embedding", None)  # no score reads it
        parts.append(answers)
    return Answers.joined(parts)


def unseen_answers(
    readers: Sequence[tuple[Predictor, Sequence[Row]]], reading: Reading, store: str
) -> list[Answers]:
    """Each model's answers for the rows that none of them saw in training or validation; an empty
    list if there are none. Each comes with the same rows, as its own column names read them."""
    for predictor, rows in readers:
        if predictor.bundle.memory.only_exact and any(row.text for row in rows):
            note(
                "A model saved by 0.1.0 knows a review only by its exact words and all its photos, "
                "so one that has been edited, or has lost a photo, may pass for unseen."
            )
            break
    known = [predictor.bundle.memory.knows_wording(rows) for predictor, rows in readers]
    to_answer = ~np.any(known, axis=0)
    if not to_answer.any():
        return []
    parts = [
        _all_answers(predictor, list(compress(rows, to_answer)), reading, store)
        for predictor, rows in readers
    ]
    known = [
        predictor.trained_on(answers)
        for (predictor, _), answers in zip(readers, parts, strict=True)
    ]
    unseen = ~np.any(known, axis=0)
    return [answers.only(unseen) for answers in parts] if unseen.any() else []
