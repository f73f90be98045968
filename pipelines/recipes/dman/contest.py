"""Scoring two DMAN models alike, though they know different tags and labels."""

from collections.abc import Sequence

import numpy as np

from vistaray.models.metrics import ResampledMap
from vistaray.pipelines.recipes.dman.truth import truth_of
from vistaray.pipelines.recipes.predictor import Answers, CommonScore, Predictor


def shared_map(predictors: Sequence[Predictor], parts: Sequence[Answers]) -> CommonScore:
    """mAP over the rows' labels, or else over the tags that either model knows. A model scores 0
    on each one that it lacks, so knowing fewer is no advantage."""
    rows = parts[0].rows
    shapes = [predictor.shape for predictor in predictors]
    readable = np.all([answers.arrays["readable"] for answers in parts], axis=0)
    by_labels = any(row.labels for row in rows) and any(shape.labels for shape in shapes)

    scorers = []
    counted = readable.copy()
    for shape, answers in zip(shapes, parts, strict=True):
        its_tags_first = dict.fromkeys(tag for each in (shape, *shapes) for tag in each.tags)
        truth = truth_of(rows, list(its_tags_first), shape.labels)
        if by_labels:
            scorers.append(ResampledMap(truth.labels, answers.arrays["labels"]))
            counted &= truth.labelled
        else:
            scorers.append(ResampledMap(truth.tags, answers.arrays["tags"]))
            counted &= truth.tagged

    metric = "map" if by_labels else "tag_map"
    return CommonScore(metric, counted, lambda places: [score(places) for score in scorers])
