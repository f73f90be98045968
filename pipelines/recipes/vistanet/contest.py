"""Scoring two VistaNet models alike, though they know different classes."""

from collections.abc import Sequence

import numpy as np

from vistaray.models.metrics import class_scores
from vistaray.pipelines.inputs import targets
from vistaray.pipelines.recipes.predictor import Answers, CommonScore, Predictor


def shared_macro_f1(predictors: Sequence[Predictor], parts: Sequence[Answers]) -> CommonScore:
    """Each model is scored over the rows' own classes, so one that it lacks is a miss."""
    rows = parts[0].rows
    truths = [targets.class_numbers(rows, predictor.shape.classes) for predictor in predictors]

    def macro_f1(places: np.ndarray) -> list[float]:
        return [
            class_scores(truth[places], answers.arrays["probabilities"][places])["macro_f1"]
            for truth, answers in zip(truths, parts, strict=True)
        ]

    return CommonScore("macro_f1", np.ones(len(rows), bool), macro_f1)
