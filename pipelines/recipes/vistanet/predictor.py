"""Predicting with VistaNet, and reading off what it attended to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vistaray.models.encoders.frozen import WeightsUnset
from vistaray.models.encoders.specs import SENTENCES, WHOLE
from vistaray.models.encoders.text import TextEncoder
from vistaray.models.metrics import Scores
from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Batch, Batcher, Shape
from vistaray.models.vistanet.heads import Verdict
from vistaray.models.vistanet.network import VistaNet
from vistaray.models.vistanet.task import review_scores
from vistaray.pipelines.inputs import targets
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, Loaded, Photos, Predictor
from vistaray.pipelines.recipes.vistanet.assembly import Assembler
from vistaray.pipelines.recipes.vistanet.sentences import Sentences

LEAST_SLOT_WEIGHT = 1e-9  # so that a slot with no weight still shows what it points at


@dataclass
class Attention:
    """One review's. View 0 is the text's own; view `j` is that of `photos[j - 1]`."""

    sentences: list[str]
    photos: list[str]
    views: np.ndarray  # [views], summing to 1
    by_view: np.ndarray  # [views, sentences], each summing to 1
    words: list[np.ndarray] | None  # each sentence's weights over its words, if it has any

    @property
    def overall(self) -> np.ndarray:
        return self.views @ self.by_view


class ReviewPredictor(Predictor[VistaNetConfig, Shape]):
    chunk = 256

    def __init__(
        self, bundle: Bundle[VistaNetConfig, Shape], device: torch.device, allow_private: bool
    ) -> None:
        super().__init__(
            bundle, device, allow_private, [WHOLE], most_photos=bundle.config.max_photos
        )
        self.assembler = Assembler(self.config, bundle.vocabulary, bundle.text_encoders)

    @cached_property
    def network(self) -> VistaNet:
        with WeightsUnset():
            network = VistaNet(self.config, self.shape)
        return self._ready(network)

    @cached_property
    def text_encoders(self) -> list[TextEncoder]:
        frozen = self.bundle.text_encoders if self.config.reader == "frozen" else []
        return [TextEncoder(encoder, self.device) for encoder in frozen]

    def _batch(self, rows: Sequence[Row], sentences: Sentences, photos: Photos) -> Batch:
        def photo_features(keys: list[str]) -> np.ndarray:
            places = {key: photos.places[photo] for photo, key in photos.keys.items()}
            return photos.features[WHOLE][[places[key] for key in keys]]

        def sentence_features(texts: list[str]) -> list[np.ndarray]:
            return [encode(texts)[SENTENCES] for encode in self.text_encoders]

        reviews, features = self.assembler(
            rows, sentences, photos.keys, photo_features, sentence_features
        )
        batcher = Batcher(replace(reviews, features=features), self.device)
        return batcher(np.arange(len(rows)))

    def _answers(self, rows: Sequence[Row], logits: torch.Tensor, photos: Photos) -> Answers:
        arrays = {"probabilities": self.network.probabilities(logits).cpu().numpy()}
        return Answers(rows, arrays, photos.problems, photos.keys)

    @torch.no_grad()
    def answer(self, rows: Sequence[Row], loaded: Loaded | None = None) -> Answers:
        photos = self._encode(rows, loaded)
        sentences = Sentences.of([row.text for row in rows], self.config)
        return self._answers(rows, self.network(self._batch(rows, sentences, photos)), photos)

    @torch.no_grad()
    def explain(self, rows: Sequence[Row]) -> tuple[Answers, list[Attention]]:
        photos = self._encode(rows)
        sentences = Sentences.of([row.text for row in rows], self.config)
        batch = self._batch(rows, sentences, photos)
        verdict, alpha = self.network.read(batch)
        weights = self._weights_by_slot(verdict, batch)
        word_weights = None
        if alpha is not None and self.config.attention != "none":
            word_weights = Ragged(batch.term_lists.offsets, alpha.cpu().numpy())

        attention = []
        for number, row in enumerate(rows):
            span = range(*batch.sentence_lists.offsets[number : number + 2])
            shown = self.assembler.readable_photos(row, photos.keys)
            joint = weights[span, : len(shown) + 1].T  # [views, sentences], summing to 1
            attention.append(
                Attention(
                    sentences=[sentences.distinct[at] for at in batch.sentence_lists[number]],
                    photos=shown,
                    views=joint.sum(1),
                    by_view=joint / joint.sum(1, keepdims=True),
                    words=[word_weights[at] for at in span] if word_weights else None,
                )
            )
        return self._answers(rows, verdict.logits, photos), attention

    def _weights_by_slot(self, verdict: Verdict, batch: Batch) -> np.ndarray:
        """[sentences, slots]. Each head counts as much as it does in the prediction."""
        shares = self.network.head_shares()
        gamma = verdict.gamma[batch.review_of_sentence] + LEAST_SLOT_WEIGHT
        return ((verdict.beta * gamma) @ shares).double().cpu().numpy()

    def records(self, answers: Answers) -> list[dict[str, Any]]:
        classes = self.shape.classes
        return [
            {
                "id": row.id,
                "label": classes[p.argmax()],
                "probabilities": dict(zip(classes, p.tolist(), strict=True)),
                "note": answers.note(row),
            }
            for row, p in zip(answers.rows, answers.arrays["probabilities"], strict=True)
        ]

    def summary(self) -> str:
        return f"classes {self.shape.classes}"

    def schema(self) -> pa.Schema:
        probabilities = pa.struct(dict.fromkeys(self.shape.classes, pa.float64()))
        return pa.schema(
            {"id": "string", "label": "string", "probabilities": probabilities, "note": "string"}
        )

    def scores(self, answers: Answers) -> tuple[Scores, int]:
        labels = targets.class_numbers(answers.rows, self.shape.classes)
        groups = np.array([row.group for row in answers.rows])
        return review_scores(labels, answers.arrays["probabilities"], groups), len(labels)
