"""Predicting with DMAN, and reading off where each tag looked."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vistaray.models.devices import send
from vistaray.models.dman.network import Dman
from vistaray.models.dman.scores import photo_scores
from vistaray.models.encoders.specs import REGIONS, WHOLE
from vistaray.models.errors import InputError
from vistaray.models.metrics import Scores
from vistaray.pipelines.inputs import splits, targets
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, Loaded, Predictor

TOP_TAGS = 10


class PhotoPredictor(Predictor):
    def __init__(self, bundle: Bundle, device: torch.device, allow_private: bool) -> None:
        super().__init__(
            bundle, device, allow_private, [REGIONS, WHOLE][: 1 + bool(bundle.shape.whole_width)]
        )
        self.chunk = 256 if device.type == "cuda" else 32

    @cached_property
    def network(self) -> Dman:
        return self._ready(Dman(self.config, self.shape))

    @torch.no_grad()
    def answer(
        self, rows: Sequence[Row], loaded: Loaded | None = None, maps: bool = False
    ) -> Answers:
        """A row with no readable photo has "seen" false, and zeros. `maps` adds [L, D] for each."""
        photos, network, shape = self._encode(rows, loaded), self.network, self.shape
        places = np.array(
            [photos.places.get(row.photos[0], -1) if row.photos else -1 for row in rows]
        )
        seen = places >= 0
        widths = {
            "embedding": network.embedder.width,
            "tags": len(shape.tags),
            "labels": len(shape.labels),
        }
        arrays = {name: np.zeros((len(rows), width), np.float32) for name, width in widths.items()}
        if maps and self.bundle.backbone:
            regions = self.bundle.backbone.spec.shapes[REGIONS][0]
            arrays["maps"] = np.zeros((len(rows), len(shape.tags), regions), np.float32)
        if seen.any():
            given = {
                name: send(array[places[seen]], self.device).float()
                for name, array in photos.features.items()
            }
            own = targets.tag_numbers(rows, shape.tags).flags(len(shape.tags))[seen]
            outcome = network.outcome(
                network(given[REGIONS], given.get(WHOLE), send(own, self.device))
            )
            found = outcome._asdict()
            if maps:
                found["maps"] = network.maps(given[REGIONS], given.get(WHOLE))
            for name, value in found.items():
                arrays[name][seen] = value.cpu().numpy()
        extra = {"seen": seen, "identity": splits.identities(rows, photos.keys)}
        return Answers(rows, arrays | extra, photos.problems)

    def records(self, answers: Answers) -> list[dict[str, Any]]:
        arrays, records = answers.arrays, []
        for number, row in enumerate(answers.rows):
            record: dict[str, Any] = {"id": row.id, "embedding": None, "tags": None, "labels": None}
            if arrays["seen"][number]:
                tags = arrays["tags"][number]
                record |= {
                    "embedding": arrays["embedding"][number].tolist(),
                    "tags": {
                        self.shape.tags[n]: float(tags[n])
                        for n in np.argsort(-tags, kind="stable")[:TOP_TAGS]
                    },
                    "labels": dict(
                        zip(self.shape.labels, arrays["labels"][number].tolist(), strict=True)
                    ),
                }
            records.append(
                record | {"note": answers.note(row) if row.photos else "The row has no photo"}
            )
        return records

    def summary(self) -> str:
        return f"{len(self.shape.tags)} tags, {len(self.shape.labels)} labels"

    def schema(self) -> pa.Schema:
        named = pa.map_(pa.string(), pa.float64())
        labels = (
            pa.struct(dict.fromkeys(self.shape.labels, pa.float64()))
            if self.shape.labels
            else named
        )
        embedding = pa.list_(pa.float32())
        return pa.schema(
            {
                "id": "string",
                "embedding": embedding,
                "tags": named,
                "labels": labels,
                "note": "string",
            }
        )

    def scores(self, answers: Answers) -> tuple[Scores, int]:
        answers, shape = answers.only(answers.arrays["seen"]), self.shape
        tags = targets.tag_numbers(answers.rows, shape.tags).flags(len(shape.tags))
        labels = targets.label_numbers(answers.rows, shape.labels).flags(len(shape.labels))
        if not (tags.any() or labels.any()):
            raise InputError(
                "No row with a readable photo has a tag or label that the model knows."
            )
        scores = photo_scores(shape, tags, labels, answers.arrays["tags"], answers.arrays["labels"])
        return scores, len(tags)
