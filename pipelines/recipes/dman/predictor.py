"""Predicting with DMAN, and reading off where each tag looked."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vistaray.models.devices import send
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.network import Dman
from vistaray.models.dman.scores import photo_scores
from vistaray.models.encoders.frozen import WeightsUnset
from vistaray.models.encoders.specs import REGIONS, WHOLE
from vistaray.models.errors import InputError
from vistaray.models.metrics import Scores
from vistaray.pipelines.inputs import targets
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.dman.truth import note_unseen_labels, truth_of
from vistaray.pipelines.recipes.predictor import Answers, Loaded, Predictor

TOP_TAGS = 10
ROWS_AT_ONCE = {"cpu": 32, "cuda": 256}


class PhotoPredictor(Predictor[DmanConfig, Shape]):
    def __init__(
        self, bundle: Bundle[DmanConfig, Shape], device: torch.device, allow_private: bool
    ) -> None:
        outputs = [REGIONS, WHOLE] if bundle.shape.whole_width else [REGIONS]
        super().__init__(bundle, device, allow_private, outputs)
        self.chunk = ROWS_AT_ONCE[device.type]

    @cached_property
    def network(self) -> Dman:
        with WeightsUnset():
            network = Dman(self.config, self.shape)
        return self._ready(network)

    def _zeros(self, count: int, maps: bool) -> dict[str, np.ndarray]:
        tags = len(self.shape.tags)
        sizes: dict[str, tuple[int, ...]] = {
            "embedding": (self.network.embedder.width,),
            "tags": (tags,),
            "labels": (len(self.shape.labels),),
        }
        if maps and self.bundle.backbone:
            regions = self.bundle.backbone.spec.shapes[REGIONS][0]
            sizes["maps"] = (tags, regions)
        return {name: np.zeros((count, *size), np.float32) for name, size in sizes.items()}

    @torch.no_grad()
    def answer(
        self, rows: Sequence[Row], loaded: Loaded | None = None, maps: bool = False
    ) -> Answers:
        """A row that is not "readable" has zeros. `maps` adds [L, D] for each."""
        photos = self._encode(rows, loaded)
        places = np.array(
            [photos.places.get(row.photos[0], -1) if row.photos else -1 for row in rows]
        )
        readable = places >= 0
        arrays = self._zeros(len(rows), maps)
        if readable.any():
            features = {
                name: send(array[places[readable]], self.device).float()
                for name, array in photos.features.items()
            }
            pixels = features[REGIONS], features.get(WHOLE)
            own_tags = targets.tag_numbers(rows, self.shape.tags).flags(len(self.shape.tags))
            logits = self.network(*pixels, send(own_tags[readable], self.device))
            found = self.network.outcome(logits)._asdict()
            if maps:
                found["maps"] = self.network.maps(*pixels)
            for name, value in found.items():
                arrays[name][readable] = value.cpu().numpy()
        arrays["readable"] = readable
        return Answers(rows, arrays, photos.problems, photos.keys)

    def records(self, answers: Answers) -> list[dict[str, Any]]:
        arrays = answers.arrays
        records = []
        for number, row in enumerate(answers.rows):
            record: dict[str, Any] = {"id": row.id, "embedding": None, "tags": None, "labels": None}
            if arrays["readable"][number]:
                tags = arrays["tags"][number]
                likeliest = np.argsort(-tags, kind="stable")[:TOP_TAGS]
                labels = arrays["labels"][number].tolist()
                record["embedding"] = arrays["embedding"][number].tolist()
                record["tags"] = {self.shape.tags[tag]: float(tags[tag]) for tag in likeliest}
                record["labels"] = dict(zip(self.shape.labels, labels, strict=True))
            record["note"] = answers.note(row) if row.photos else "The row has no photo"
            records.append(record)
        return records

    def summary(self) -> str:
        return f"{len(self.shape.tags)} tags, {len(self.shape.labels)} labels"

    def schema(self) -> pa.Schema:
        chances_by_name = pa.map_(pa.string(), pa.float64())
        labels = chances_by_name  # Parquet cannot hold a struct without fields
        if self.shape.labels:
            labels = pa.struct(dict.fromkeys(self.shape.labels, pa.float64()))
        return pa.schema(
            {
                "id": "string",
                "embedding": pa.list_(pa.float32()),
                "tags": chances_by_name,
                "labels": labels,
                "note": "string",
            }
        )

    def scores(self, answers: Answers) -> tuple[Scores, int]:
        answers = answers.only(answers.arrays["readable"])
        truth = truth_of(answers.rows, self.shape.tags, self.shape.labels)
        note_unseen_labels(truth.label_names[len(self.shape.labels) :], self.shape.labels)
        scores = photo_scores(truth, answers.arrays["tags"], answers.arrays["labels"])
        counted = truth.tagged
        if any(not name.startswith("tag_") for name in scores):
            counted = counted | truth.labelled
        if not counted.any():
            raise InputError(
                "No row with a readable photo has a tag or label that the model knows."
            )
        if not scores:
            raise InputError("Only one row has a tag that the model knows: too few to score.")
        return scores, int(counted.sum())
