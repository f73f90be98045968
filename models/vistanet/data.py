"""Reviews as arrays, and the batches cut from them. Nothing in a batch is padding."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vistaray.models.devices import Features, send
from vistaray.models.kernels.gru import Packing
from vistaray.models.ragged import Ragged

PHOTOS = "photos"  # among the features; the others are of sentences, one for each encoder


@dataclass
class Shape:
    """What the data decides about the network."""

    classes: list[str]
    ordered: bool  # the classes are numbers, and so may be a scale
    terms: int  # size of the vocabulary
    word_size: int
    sentence_width: int
    photo_width: int  # 0 if training had no photos
    transformer: dict[str, Any] | None = None  # the configuration of an encoder that is tuned


@dataclass
class Reviews:
    sentences: Ragged  # review -> distinct sentences; never empty
    terms: Ragged  # distinct sentence -> words, n-grams or an encoder's tokens
    photos: Ragged  # review -> distinct photos
    features: dict[str, np.ndarray] = field(default_factory=dict)  # "photos", "text0", "text1"...


@dataclass
class Batch:
    """B reviews, with S sentences of T terms, and P photos in at most J slots a review."""

    size: int
    review_of_sentence: Tensor  # [S]
    sentence_of_term: Tensor  # [T]
    terms: Tensor  # [distinct terms]
    term_rows: Tensor  # [T], into `terms`
    sentence_features: Tensor | None  # [S, width]
    photo_features: Tensor  # [P, width]
    slots: Tensor  # [B, J]: 0 where there is no photo, else 1 + its row in `photo_features`
    review_of_photo: Tensor  # [P]
    sentence_lists: Ragged
    term_lists: Ragged

    def packing(self, lists: Ragged) -> Packing:
        return Packing.of(lists, self.slots.device)


class Batcher:
    def __init__(self, reviews: Reviews, device: torch.device, room: float = 0.0) -> None:
        """Features stay on a card while they fit in `room`, a part of the worker's share of it."""
        self.reviews = reviews
        self.device = device
        tables = {name: Features(array, device, room) for name, array in reviews.features.items()}
        self.photo_table = tables.pop(PHOTOS, None)
        self.text_tables = [tables[name] for name in sorted(tables)]

    def __call__(self, rows: np.ndarray) -> Batch:
        device = self.device
        sentences = self.reviews.sentences.take(rows)
        terms = self.reviews.terms.take(sentences.values)
        distinct_terms, term_rows = np.unique(terms.values, return_inverse=True)
        texts = [table[sentences.values] for table in self.text_tables]

        photos = self.reviews.photos.take(rows)
        slots = np.zeros((len(rows), photos.lengths.max() + 1), np.int64)  # slot 0 is for MEAN
        slots[photos.owners, photos.places + 1] = np.arange(len(photos.values)) + 1
        if self.photo_table:
            photo_features = self.photo_table[photos.values]
        else:
            photo_features = torch.empty(0, device=device)

        return Batch(
            size=len(rows),
            review_of_sentence=send(sentences.owners, device),
            sentence_of_term=send(terms.owners, device),
            terms=send(distinct_terms, device),
            term_rows=send(term_rows, device),
            sentence_features=torch.cat(texts, 1) if texts else None,
            photo_features=photo_features,
            slots=send(slots, device),
            review_of_photo=send(photos.owners, device),
            sentence_lists=sentences,
            term_lists=terms,
        )
