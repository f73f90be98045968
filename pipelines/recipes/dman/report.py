"""What a finished DMAN run logs beside its model."""

import numpy as np

from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.scores import photo_scores
from vistaray.models.metrics import Scores, average_precisions
from vistaray.models.task import Outputs
from vistaray.pipelines.recipes.prepared import Prepared
from vistaray.pipelines.recipes.report import plot_per_label, write_predictions


def random_ranking_scores(data: SocialPhotos, split: str) -> Scores:
    rows = data.annotated(split)
    rng = np.random.default_rng(0)
    random_tags = rng.random((len(rows), len(data.shape.tags)), np.float32)
    random_labels = rng.random((len(rows), len(data.shape.labels)), np.float32)
    return photo_scores(data.truth(rows), random_tags, random_labels)


def write_report(
    prepared: Prepared[SocialPhotos], outputs: Outputs, split: str, folder: str
) -> None:
    """On the labels or, if there are none, on the commonest tags."""
    places = prepared.data.splits[split]
    truth = prepared.data.truth(places)
    ((column, scores),) = outputs.items()
    if column == "labels":
        names = truth.label_names
        flags = truth.labels
        counted = truth.labelled
    else:
        names = truth.tag_names[: scores.shape[1]]
        flags = truth.tags[:, : len(names)]
        counted = truth.tagged
    precisions = average_precisions(flags[counted], scores[counted])
    plot_per_label(names, precisions, "Average precision", split, folder)

    rows = [prepared.rows[place] for place in places]
    path = f"{folder}/{split}_predictions.parquet"
    write_predictions(rows, column, names[: scores.shape[1]], scores, path)
