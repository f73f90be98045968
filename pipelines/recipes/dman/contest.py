"""Scoring two DMAN models alike, though they know different tags and labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vistaray.models.metrics import mean_average_precision
from vistaray.pipelines.recipes.predictor import Answers


def shared_map(predictors: Sequence[Any], parts: Sequence[Answers]) -> list[float]:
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
