"""Scoring a candidate against the champion, on rows that neither has seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vistaray.models.errors import InputError
from vistaray.models.metrics import mean_average_precision
from vistaray.pipelines.inference.predictor import Answers
from vistaray.pipelines.inference.tables import all_answers, open_model, rows_to_score
from vistaray.pipelines.inputs.tables import Reading, table_name


def _shared_map(predictors: Sequence[Any], parts: Sequence[Answers]) -> list[float]:
    """mAP over the labels (else tags) that either model knows, so knowing fewer is no advantage."""
    rows = parts[0].rows
    kind = (
        "labels"
        if any(row.labels for row in rows) and any(p.shape.labels for p in predictors)
        else "tags"
    )
    known = [
        [name.casefold() for name in getattr(predictor.shape, kind)] for predictor in predictors
    ]
    columns = {name: place for place, name in enumerate(dict.fromkeys(known[0] + known[1]))}
    truth = np.zeros((len(rows), len(columns)), np.float32)
    for number, row in enumerate(rows):
        truth[
            number, [columns[n] for name in getattr(row, kind) if (n := name.casefold()) in columns]
        ] = 1
    counted, scores = truth.any(1), []
    for names, answers in zip(known, parts, strict=True):
        said = np.zeros_like(truth)
        said[:, [columns[name] for name in names]] = answers.arrays[kind]
        scores.append(mean_average_precision(truth[counted], said[counted]))
    return scores


def contest(
    uris: Sequence[str], table: Any, reading: Reading, store: str
) -> tuple[str, list[float], int]:
    """The metric, each of the two models' score, and the number of rows behind them."""
    predictors = [open_model(uri, store, reading) for uri in uris]
    if len({predictor.config.model for predictor in predictors}) > 1:
        raise InputError(
            f"{' and '.join(uris)} are different kinds of model, so they cannot be compared."
        )
    rows = rows_to_score(predictors[0].config.model, table, reading, test_only=False)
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
    if predictors[0].config.model == "dman":
        return "map", _shared_map(predictors, parts), int(fresh.sum())
    scores = [
        predictor.scores(answers)[0]["macro_f1"]
        for predictor, answers in zip(predictors, parts, strict=True)
    ]
    return "macro_f1", scores, int(fresh.sum())
