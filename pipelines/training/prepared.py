"""A table made ready to train on, and the steps that both models take to get there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vistaray.models.encoders.frozen import Frozen
from vistaray.pipelines.bundle import Bundle
from vistaray.pipelines.features.staging import Selection
from vistaray.pipelines.features.store import Column, as_keys
from vistaray.pipelines.inputs import splits
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.storage import digest

# Settings that shape the prepared data. Runs that differ in any other can share it.
DATA_SETTINGS = (
    *(
        "backbone",
        "image_size",
        "half_precision",
        "reader",
        "text_encoders",
        "glove",
        "word_size",
        "vocabulary_size",
    ),
    *("max_sentences", "max_words", "max_photos", "mean_photo", "hierarchy"),
    *("embedder", "max_tags", "tag_encoder", "held_out_links"),
)


@dataclass
class Prepared:
    data: Any  # for the model's task, less the features
    features: dict[str, Selection]
    bundle: Bundle  # all but the trained weights
    rows: Sequence[Row]
    fingerprint: str  # of the rows, photo contents and links
    report: dict[str, Any]  # "rows", "photos", "leaks" and, for reviews, "text"

    @property
    def identity(self) -> str:
        """The fingerprint, plus every encoder and pretrained weight that training starts from."""
        initial = [np.ascontiguousarray(a).data for a in getattr(self.data, "initial", {}).values()]
        return digest(
            self.fingerprint, *(s.column.folder for s in self.features.values()), *initial
        )


def photo_selection(store: str, backbone: Frozen, output: str, keys: Sequence[str]) -> Selection:
    shape = tuple(backbone.spec["shapes"][output])
    return Selection(Column.of(store, backbone.spec, output), as_keys(keys), shape)


def describe(
    rows: Sequence[Row], sides: np.ndarray, keys: Mapping[str, str], *more: Any
) -> tuple[str, np.ndarray, dict[str, Any]]:
    """The rows' fingerprint, the identities of those that a model will see, and their counts."""
    lines = (
        repr((r.id, r.text, [keys.get(p) for p in r.photos], r.labels, r.tags, r.group))
        for r in rows
    )
    fingerprint = digest(*map(digest, lines), sides.tobytes(), *more)
    seen = np.unique(splits.identities(rows, keys)[sides != "test"])
    counts = {name: len(part) for name, part in splits.by_name(sides).items()}
    return fingerprint, seen, {"rows": counts, "leaks": splits.leaks(rows, sides, keys)}
