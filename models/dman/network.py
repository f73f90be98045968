"""DMAN (Huang et al., 2017): one network, shared by the three branches of a triplet."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vistaray.models.dman.baselines import CcaEmbedder, PlainEmbedder
from vistaray.models.dman.classifier import EmbeddingClassifier, FullClassifier
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Embedder, PaperEmbedder, Seen, Shape, SharpEmbedder
from vistaray.models.layers import Standardize

EMBEDDERS = {"sharp": SharpEmbedder, "paper": PaperEmbedder, "plain": PlainEmbedder, "cca": CcaEmbedder}


class Outcome(NamedTuple):
    embedding: Tensor  # [B, width]
    tags: Tensor  # [B, L]
    labels: Tensor  # [B, labels]


class Dman(nn.Module):
    meanings: Tensor
    calibration: Tensor  # scale and shift, for tag logits and for label logits

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        self.shape, self.raw_regions = shape, config.embedder == "paper"
        self.standardize_regions = Standardize(shape.region_width)
        self.standardize_summary = Standardize(shape.summary_width)
        self.register_buffer("meanings", torch.zeros(len(shape.tags), shape.meaning_width))
        self.register_buffer("calibration", torch.tensor([[1.0, 0.0], [1.0, 0.0]]))
        self.embedder: Embedder = EMBEDDERS[config.embedder](config, shape)
        self.classifier: FullClassifier | EmbeddingClassifier | None = None
        width = self.embedder.width
        if shape.labels and config.classifier == "full" and not config.closed_form:
            self.classifier = FullClassifier(width, shape, 2 * config.hidden_size, config.dropout)
        elif shape.labels:
            self.classifier = EmbeddingClassifier(width, len(shape.labels), config.dropout)
            self.classifier.requires_grad_(False)  # until the embedding is finished

    @staticmethod
    def summarize(regions: Tensor, whole: Tensor | None) -> Tensor:
        return regions.mean(1) if whole is None else whole

    def see(self, regions: Tensor, whole: Tensor | None) -> Seen:
        summary = self.standardize_summary(self.summarize(regions, whole))
        regions = regions if self.raw_regions else self.standardize_regions(regions)
        return Seen(regions, summary, self.meanings)

    def forward(self, regions: Tensor, whole: Tensor | None, own_tags: Tensor) -> Tensor:
        """Everything side by side in one matrix, for ranks to exchange. `parts` divides it.
        The photo's own tags reach the labels and nothing else."""
        seen = self.see(regions, whole)
        embedding, tags = self.embedder(seen)
        parts = [embedding, tags.flatten(1)]
        if isinstance(self.classifier, FullClassifier):
            parts.append(self.classifier(embedding.detach(), seen, own_tags).flatten(1))
        return torch.cat([part.to(regions.dtype) for part in parts], 1)

    def parts(self, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embedding, tag logits [B, views, L] and, if trained alongside, label logits."""
        width, views = self.embedder.width, self.embedder.views
        end = width + views * len(self.shape.tags)
        tags, labels = packed[:, width:end], packed[:, end:]
        return packed[:, :width], tags.unflatten(1, (views, -1)), labels.unflatten(1, (2, labels.shape[1] // 2))

    def logits(self, packed: Tensor) -> Outcome:
        embedding, tags, labels = self.parts(packed)
        if isinstance(self.classifier, EmbeddingClassifier):
            labels = self.classifier(embedding.to(self.meanings.device)).to(packed.device)[:, None]
        return Outcome(embedding, tags.mean(1), labels.mean(1))

    def outcome(self, packed: Tensor) -> Outcome:
        """With tags and labels as probabilities."""
        embedding, *logits = self.logits(packed)
        pairs = zip(logits, self.calibration.tolist(), strict=True)
        return Outcome(embedding, *(torch.sigmoid(x * scale + shift) for x, (scale, shift) in pairs))
