"""A table made ready to train on, and the steps that models take to get there."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

from vistaray.models.encoders.frozen import Frozen
from vistaray.pipelines.features.staging import Selection
from vistaray.pipelines.features.store import Column, as_keys
from vistaray.pipelines.inputs import splits
from vistaray.pipelines.inputs.likeness import Memory, marks_of
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.base import DataT
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.storage import digest


@dataclass
class Prepared(Generic[DataT]):
    data: DataT  # for the model's task, less the features
    features: dict[str, Selection]
    bundle: Bundle  # all but the trained weights
    rows: Sequence[Row]
    valid: np.ndarray  # the validation rows' places
    fingerprint: str  # of the rows, photo contents and links
    report: dict[str, Any]  # for the result: "rows", "photos", "leaks", and any of the model's own
    pretrained: dict[str, np.ndarray] = field(default_factory=dict)  # weights that it starts from

    @property
    def identity(self) -> str:
        """The fingerprint, plus every encoder and pretrained weight that training starts from."""
        weights = [np.ascontiguousarray(array).data for array in self.pretrained.values()]
        # Without the store's own path, so that a run resumes in a store that has been moved.
        columns = [os.path.basename(chosen.column.folder) for chosen in self.features.values()]
        return digest(self.fingerprint, *columns, *weights)


def photo_selection(store: str, backbone: Frozen, output: str, keys: Sequence[str]) -> Selection:
    shape = tuple(backbone.spec.shapes[output])
    return Selection(Column.of(store, backbone.spec, output), as_keys(keys), shape)


def describe(
    rows: Sequence[Row], sides: np.ndarray, keys: Mapping[str, str], *more: bytes | memoryview
) -> tuple[str, Memory, dict[str, Any]]:
    """The rows' fingerprint, what a model will remember of them, and their counts."""
    # The fingerprint finds the unfinished runs of earlier releases, so its formula stays.
    lines = (
        repr((r.id, r.text, [keys.get(p) for p in r.photos], r.labels, r.tags, r.group))
        for r in rows
    )
    fingerprint = digest(*map(digest, lines), sides.tobytes(), *more)
    memory = Memory.of([marks_of(row, keys) for row in rows], sides != "test")
    counts = {name: len(part) for name, part in splits.by_name(sides).items()}
    return fingerprint, memory, {"rows": counts, "leaks": splits.leaks(rows, sides, keys)}
