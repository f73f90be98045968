"""DMAN's scores, from its outputs."""

import numpy as np

from vistaray.models.dman.embedders import Shape
from vistaray.models.metrics import Scores, label_scores, mean_average_precision, precision_at

COMMON_TAGS = 20


def photo_scores(
    shape: Shape,
    true_tags: np.ndarray,
    true_labels: np.ndarray,
    tags: np.ndarray,
    labels: np.ndarray,
    distances: np.ndarray | None = None,
) -> Scores:
    """Rows without labels count for tag scores only. With no labels at all, `map` is over tags."""
    scores = {"tag_map": mean_average_precision(true_tags, tags)}
    labelled = true_labels.any(1)
    if labelled.any():
        scores |= label_scores(true_labels[labelled], labels[labelled])
    scores.setdefault("map", scores["tag_map"])

    # The queries are the labels that are also tags, as in the paper; failing that, common tags.
    places = {tag: place for place, tag in enumerate(shape.tags)}
    asked = [
        n
        for n, name in enumerate(shape.labels)
        if name.lower() in places and true_labels[:, n].any()
    ]
    if asked:
        rows, relevant = labelled, true_labels[labelled][:, asked]
        queries = [places[shape.labels[n].lower()] for n in asked]
    else:
        rows, queries = np.ones(len(tags), bool), list(range(min(COMMON_TAGS, len(shape.tags))))
        relevant = true_tags[:, queries]
    for k in (10, 50):
        scores[f"p_at_{k}"] = precision_at(k, relevant, tags[:, queries][rows])
        if distances is not None:
            scores[f"p_at_{k}_distance"] = precision_at(k, relevant, -distances[:, queries][rows])
    return scores
