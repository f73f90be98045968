"""DMAN (Huang et al., 2017): one network, shared by the three branches of a triplet."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vistaray.models.dman.baselines import CcaEmbedder, PlainEmbedder
from vistaray.models.dman.calibration import mixed, starting_mix
from vistaray.models.dman.classifier import EmbeddingClassifier, FullClassifier
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Embedder, PaperEmbedder, PhotoBatch, Shape
from vistaray.models.dman.sharp import SharpEmbedder
from vistaray.models.layers import Standardize

EMBEDDERS = {
    "sharp": SharpEmbedder,
    "paper": PaperEmbedder,
    "plain": PlainEmbedder,
    "cca": CcaEmbedder,
}
HALF_PRECISION_ERROR = 0.05  # how far apart two roundings of one feature may be


class Logits(NamedTuple):
    embedding: Tensor  # [B, width]
    tags: Tensor  # [B, views, L]
    labels: Tensor  # [B, views, labels]


class Outcome(NamedTuple):
    embedding: Tensor  # [B, width]
    tags: Tensor  # [B, L] probabilities
    labels: Tensor  # [B, labels] probabilities


class Dman(nn.Module):
    meanings: Tensor
    tag_mix: Tensor
    label_mix: Tensor

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.standardizes_regions = config.standardize_regions
        self.standardize_regions = Standardize(shape.region_width)
        self.standardize_summary = Standardize(shape.summary_width)
        self.register_buffer("meanings", torch.zeros(len(shape.tags), shape.meaning_width))
        self.embedder: Embedder = EMBEDDERS[config.embedder](config, shape)
        self.classifier = _classifier(config, shape, self.embedder.width)
        label_weights = self.classifier.view_weights if self.classifier else (1.0,)
        self.register_buffer("tag_mix", starting_mix(self.embedder.view_weights))
        self.register_buffer("label_mix", starting_mix(label_weights))

    @property
    def reads_summary(self) -> bool:
        return self.embedder.reads_summary or isinstance(self.classifier, FullClassifier)

    @staticmethod
    def summarize(regions: Tensor, whole: Tensor | None) -> Tensor:
        return regions.mean(1) if whole is None else whole

    def see(self, regions: Tensor, whole: Tensor | None) -> PhotoBatch:
        summary = self.standardize_summary(self.summarize(regions, whole))
        if self.standardizes_regions:
            regions = self.standardize_regions(regions)
        return PhotoBatch(regions, summary, self.meanings)

    def forward(self, regions: Tensor, whole: Tensor | None, own_tags: Tensor) -> Logits:
        """All that trains together. The photo's own tags reach the labels and nothing else. The
        paper's classifier trains afterwards, so its labels are left to `with_labels`."""
        photos = self.see(regions, whole)
        embedding, tags = self.embedder(photos)
        if isinstance(self.classifier, FullClassifier):
            labels = self.classifier(embedding.detach(), photos, own_tags)
        else:
            labels = tags.new_zeros(len(tags), 1, 0)
        # Under autocast some come out in half precision; the losses are taken in full.
        return Logits(embedding.float(), tags.float(), labels.float())

    def with_labels(self, logits: Logits) -> Logits:
        if not isinstance(self.classifier, EmbeddingClassifier):
            return logits
        labels = self.classifier(logits.embedding.to(self.meanings.device))
        return logits._replace(labels=labels.to(logits.embedding.device))

    def outcome(self, logits: Logits) -> Outcome:
        logits = self.with_labels(logits)
        tags = mixed(logits.tags, self.tag_mix).sigmoid()
        labels = mixed(logits.labels, self.label_mix).sigmoid()
        return Outcome(logits.embedding, tags, labels)

    def maps(self, regions: Tensor, whole: Tensor | None) -> Tensor:
        """[B, L, D]: where each tag looks."""
        return self.embedder.maps(self.see(regions, whole), self._summary_terms(regions, whole))

    def _summary_terms(self, regions: Tensor, whole: Tensor | None) -> Tensor | None:
        """Most backbones' summaries end with the mean of the regions. What is read from that part
        can be traced back to each region."""
        width = regions.shape[2]
        end = self.summarize(regions, whole)[:, -width:]
        if end.shape[1] != width:
            return None
        if not torch.allclose(end, regions.mean(1), HALF_PRECISION_ERROR, HALF_PRECISION_ERROR):
            return None
        return regions * self.standardize_summary.scale[-width:]


def _classifier(
    config: DmanConfig, shape: Shape, width: int
) -> FullClassifier | EmbeddingClassifier | None:
    if not shape.labels:
        return None
    if config.classifier == "full" and not config.closed_form:
        return FullClassifier(width, shape, 2 * config.hidden_size, config.dropout)
    classifier = EmbeddingClassifier(width, len(shape.labels), config.dropout)
    return classifier.requires_grad_(False)  # until the embedding is finished
