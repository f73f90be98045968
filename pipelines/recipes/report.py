"""The parts of a finished run's report that any model can use."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.pages import plots


def plot_per_label(
    names: Sequence[str], values: np.ndarray, measure: str, split: str, folder: str
) -> None:
    known = {name: value for name, value in zip(names, values, strict=True) if not np.isnan(value)}
    if known:
        title = f"{measure} per label on {split}"
        plots.bars(known, measure, title, f"{folder}/precision_per_label.png")


def write_predictions(
    rows: Sequence[Row], column: str, names: Sequence[str], scores: np.ndarray, path: str
) -> None:
    """`scores` is [rows, names]."""
    scored = pa.StructArray.from_arrays(list(scores.T), names)
    pq.write_table(pa.table({"id": [row.id for row in rows], column: scored}), path)
