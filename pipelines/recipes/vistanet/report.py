"""What a finished VistaNet run logs beside its model."""

import numpy as np

from vistaray.models.metrics import Scores, class_scores, confusion
from vistaray.models.task import Outputs
from vistaray.models.vistanet.task import LabelledReviews
from vistaray.pipelines.pages import plots
from vistaray.pipelines.recipes.prepared import Prepared
from vistaray.pipelines.recipes.report import plot_per_label, write_predictions


def commonest_class_scores(data: LabelledReviews, split: str) -> Scores:
    rows = data.splits[split]
    counts = data.training_counts()
    return class_scores(data.labels[rows], np.tile(counts / counts.sum(), (len(rows), 1)))


def write_report(
    prepared: Prepared[LabelledReviews], outputs: Outputs, split: str, folder: str
) -> None:
    classes = prepared.data.shape.classes
    places = prepared.data.splits[split]
    labels = prepared.data.labels[places]
    probabilities = outputs["probabilities"]

    counts = confusion(labels, probabilities.argmax(1), max(len(classes), labels.max() + 1))
    known = counts[: len(classes), : len(classes)]
    plots.confusion_matrix(
        known, classes, f"Confusion on {split}", f"{folder}/confusion_matrix.png"
    )
    precision = counts.diagonal() / np.maximum(counts.sum(0), 1)
    plot_per_label(classes, precision[: len(classes)], "Precision", split, folder)

    rows = [prepared.rows[place] for place in places]
    path = f"{folder}/{split}_predictions.parquet"
    write_predictions(rows, "probabilities", classes, probabilities, path)
