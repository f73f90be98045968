"""What a finished DMAN run logs beside its model."""

import numpy as np

from vistaray.models.dman.scores import photo_scores
from vistaray.models.dman.task import SocialPhotos
from vistaray.models.metrics import Scores, average_precisions
from vistaray.models.task import Outputs
from vistaray.pipelines.recipes.prepared import Prepared
from vistaray.pipelines.recipes.report import plot_per_label, write_predictions


def random_ranking_scores(data: SocialPhotos, split: str) -> Scores:
    rows = data.splits[split]
    tags = data.tags.take(rows).flags(len(data.shape.tags))
    labels = data.labels.take(rows).flags(len(data.shape.labels))
    rng = np.random.default_rng(0)
    random_tags = rng.random(tags.shape, np.float32)
    random_labels = rng.random(labels.shape, np.float32)
    return photo_scores(data.shape, tags, labels, random_tags, random_labels)


def write_report(
    prepared: Prepared[SocialPhotos], outputs: Outputs, split: str, folder: str
) -> None:
    """On the labels or, if there are none, on the commonest tags."""
    data = prepared.data
    places = data.splits[split]
    ((column, scores),) = outputs.items()
    if column == "labels":
        names = data.shape.labels
        truth = data.labels.take(places).flags(len(names))
        counted = truth.any(1)
    else:
        names = data.shape.tags[: scores.shape[1]]
        truth = data.tags.take(places).flags(len(data.shape.tags))[:, : len(names)]
        counted = np.ones(len(places), bool)
    precisions = average_precisions(truth[counted], scores[counted])
    plot_per_label(names, precisions, "Average precision", split, folder)

    rows = [prepared.rows[place] for place in places]
    write_predictions(rows, column, names, scores, f"{folder}/{split}_predictions.parquet")
