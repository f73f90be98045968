"""Predicting with VistaNet, and reading off what it attended to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vistaray.models.encoders.specs import SENTENCES, WHOLE
from vistaray.models.encoders.text import TextEncoder, Tokens
from vistaray.models.metrics import Scores
from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.data import Batch, Batcher, Reviews
from vistaray.models.vistanet.network import VistaNet
from vistaray.models.vistanet.task import review_scores
from vistaray.pipelines.inputs import splits, targets
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, Loaded, Photos, Predictor
from vistaray.pipelines.recipes.vistanet.sentences import Sentences


@dataclass
class Attention:
    """One review's. View 0 is the text's own; view `j` is that of `photos[j - 1]`."""

    sentences: list[str]
    photos: list[Any]
    views: np.ndarray  # [views], summing to 1
    by_view: np.ndarray  # [views, sentences], each summing to 1
    words: list[np.ndarray] | None  # each sentence's weights over its words, if it has any

    @property
    def overall(self) -> np.ndarray:
        return self.views @ self.by_view


class ReviewPredictor(Predictor):
    chunk = 256

    def __init__(self, bundle: Bundle, device: torch.device, allow_private: bool) -> None:
        super().__init__(bundle, device, allow_private, [WHOLE])
        self.numbers = {term: number for number, term in enumerate(bundle.vocabulary)}
        self.tokens = (
            Tokens(bundle.text_encoders[0].spec) if self.config.reader == "tuned" else None
        )

    @cached_property
    def network(self) -> VistaNet:
        return self._ready(VistaNet(self.config, self.shape))

    @cached_property
    def text_encoders(self) -> list[TextEncoder]:
        frozen = self.bundle.text_encoders if self.config.reader == "frozen" else []
        return [TextEncoder(encoder, self.device) for encoder in frozen]

    def _batch(
        self, rows: Sequence[Row], loaded: Loaded | None = None
    ) -> tuple[Batch, Sentences, Photos]:
        photos = self._encode(rows, loaded)
        sentences = Sentences.of([row.text for row in rows], self.config)
        features = {
            f"text{n}": encode(sentences.distinct)[SENTENCES]
            for n, encode in enumerate(self.text_encoders)
        }
        if photos.features:
            features["photos"] = photos.features[WHOLE]
        lists = Ragged.of(
            [photos.places[p] for p in self.photos_of(r) if p in photos.places] for r in rows
        )
        reviews = Reviews(
            sentences.of_review, sentences.terms(self.numbers, self.tokens), lists, features
        )
        return Batcher(reviews, self.device)(np.arange(len(rows))), sentences, photos

    def _answers(self, rows: Sequence[Row], logits: torch.Tensor, photos: Photos) -> Answers:
        arrays = {"probabilities": self.network.probabilities(logits).cpu().numpy()}
        return Answers(
            rows, arrays | {"identity": splits.identities(rows, photos.keys)}, photos.problems
        )

    @torch.no_grad()
    def answer(self, rows: Sequence[Row], loaded: Loaded | None = None) -> Answers:
        batch, _, photos = self._batch(rows, loaded)
        return self._answers(rows, self.network(batch), photos)

    @torch.no_grad()
    def explain(self, rows: Sequence[Row]) -> tuple[Answers, list[Attention]]:
        """The heads' attention, each counting as much as it does in the prediction."""
        batch, sentences, photos = self._batch(rows)
        verdicts, alpha = self.network.read(batch)
        shares = (self.network.head_weights / self.network.head_weights.sum()).tolist()
        joint = sum(
            w * v.beta * v.gamma[batch.review_of_sentence]
            for w, v in zip(shares, verdicts, strict=True)
        )
        plain = sum(w * v.beta for w, v in zip(shares, verdicts, strict=True))
        weights = torch.as_tensor(joint + 1e-9 * plain).double().cpu().numpy()  # [S, J]
        word_weights = None
        if alpha is not None and self.config.attention != "none":
            word_weights = Ragged(batch.term_lists.offsets, alpha.cpu().numpy())
        attention = []
        for number, row in enumerate(rows):
            span = range(*batch.sentence_lists.offsets[number : number + 2])
            texts = [sentences.distinct[place] for place in batch.sentence_lists[number]]
            shown = [photo for photo in self.photos_of(row) if photo in photos.places]
            mine = weights[span, : len(shown) + 1].T
            words = [word_weights[at] for at in span] if word_weights else None
            attention.append(
                Attention(texts, shown, mine.sum(1), mine / mine.sum(1, keepdims=True), words)
            )
        return self._answers(rows, torch.stack([v.logits for v in verdicts], 1), photos), attention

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
