"""Scoring a candidate against the champion, on rows that neither has seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vistaray.models.errors import InputError
from vistaray.pipelines.inference.tables import all_answers, rows_to_score
from vistaray.pipelines.inputs.tables import Reading, table_name
from vistaray.pipelines.registry.models import open_model


def contest(
    uris: Sequence[str], table: Any, reading: Reading, store: str
) -> tuple[str, list[float], int]:
    """The metric, each of the two models' score, and the number of rows behind them."""
    predictors = [open_model(uri, store, reading) for uri in uris]
    if len({predictor.config.model for predictor in predictors}) > 1:
        raise InputError(
            f"{' and '.join(uris)} are different kinds of model, so they cannot be compared."
        )
    recipe = predictors[0].bundle.recipe
    rows = rows_to_score(recipe, table, reading, test_only=False)
    parts = [all_answers(predictor, rows, reading, store) for predictor in predictors]
    fresh = np.ones(len(rows), bool)
    for predictor, answers in zip(predictors, parts, strict=True):
        fresh &= ~np.isin(answers.arrays["identity"], predictor.bundle.seen) & answers.arrays.get(
            "seen", True
        )
    if not fresh.any():
        raise InputError(
            f"Every row of {table_name(table)} was used to train one of the two models. "
            "Give new rows."
        )
    parts = [answers.only(fresh) for answers in parts]
    metric, scores = recipe.common_score(predictors, parts)
    return metric, scores, int(fresh.sum())
