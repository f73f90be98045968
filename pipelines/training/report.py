"""What a finished run logs beside its model: plots, predictions, and a trivial baseline."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vistaray.models.dman.scores import photo_scores
from vistaray.models.metrics import Scores, average_precisions, class_scores, confusion
from vistaray.pipelines.pages import plots
from vistaray.pipelines.training.prepared import Prepared
from vistaray.pipelines.training.worker import Trained


def trivial_scores(prepared: Prepared, split: str) -> Scores:
    """Of always naming the commonest class or, for DMAN, of ranking photos at random."""
    data, shape = prepared.data, prepared.bundle.shape
    rows = data.splits[split]
    if prepared.bundle.config.model == "vistanet":
        counts = np.bincount(data.labels[data.splits["train"]], minlength=len(shape.classes))
        return class_scores(data.labels[rows], np.tile(counts / counts.sum(), (len(rows), 1)))
    tags, labels = (
        data.tags.take(rows).flags(len(shape.tags)),
        data.labels.take(rows).flags(len(shape.labels)),
    )
    rng = np.random.default_rng(0)
    return photo_scores(
        shape, tags, labels, *(rng.random(x.shape, np.float32) for x in (tags, labels))
    )


def write_report(prepared: Prepared, trained: Trained, split: str, folder: str) -> None:
    data, shape = prepared.data, prepared.bundle.shape
    rows, ((kind, outputs),) = data.splits[split], trained.outputs[split].items()
    if kind == "probabilities":
        names, labels = shape.classes, data.labels[rows]
        counts = confusion(labels, outputs.argmax(1), max(len(names), labels.max() + 1))
        plots.confusion_matrix(
            counts[: len(names), : len(names)],
            names,
            f"Confusion on {split}",
            f"{folder}/confusion_matrix.png",
        )
        measure, values = (
            "Precision",
            (counts.diagonal() / np.maximum(counts.sum(0), 1))[: len(names)],
        )
    else:
        truth = (
            getattr(data, kind).take(rows).flags(len(getattr(shape, kind)))[:, : outputs.shape[1]]
        )
        names, counted = getattr(shape, kind)[: outputs.shape[1]], truth.any(1) | (kind == "tags")
        measure, values = "Average precision", average_precisions(truth[counted], outputs[counted])
    known = {name: value for name, value in zip(names, values, strict=True) if not np.isnan(value)}
    if known:
        plots.bars(
            known, measure, f"{measure} per label on {split}", f"{folder}/precision_per_label.png"
        )
    scored = pa.StructArray.from_arrays(list(outputs.T), names)
    table = pa.table({"id": [prepared.rows[row].id for row in rows], kind: scored})
    pq.write_table(table, f"{folder}/{split}_predictions.parquet")
