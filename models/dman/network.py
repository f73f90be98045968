"""DMAN (Huang et al., 2017): one network, shared by the three branches of a triplet."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vistaray.models.dman.baselines import CcaEmbedder, PlainEmbedder
from vistaray.models.dman.classifier import EmbeddingClassifier, FullClassifier
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Embedder, PaperEmbedder, Seen, Shape
from vistaray.models.dman.sharp import SharpEmbedder
from vistaray.models.layers import Standardize

EMBEDDERS = {
    "sharp": SharpEmbedder,
    "paper": PaperEmbedder,
    "plain": PlainEmbedder,
    "cca": CcaEmbedder,
}


class Outcome(NamedTuple):
    embedding: Tensor
    tags: Tensor
    labels: Tensor


class Dman(nn.Module):
    meanings: Tensor
    # A weight for each view of the logits, then a shift. Calibration adjusts them.
    tag_mix: Tensor
    label_mix: Tensor

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        self.shape, self.raw_regions = shape, config.embedder == "paper"
        self.standardize_regions = Standardize(shape.region_width)
        self.standardize_summary = Standardize(shape.summary_width)
        self.register_buffer("meanings", torch.zeros(len(shape.tags), shape.meaning_width))
        self.embedder: Embedder = EMBEDDERS[config.embedder](config, shape)
        self.classifier: FullClassifier | EmbeddingClassifier | None = None
        width = self.embedder.width
        if shape.labels and config.classifier == "full" and not config.closed_form:
            self.classifier = FullClassifier(width, shape, 2 * config.hidden_size, config.dropout)
        elif shape.labels:
            self.classifier = EmbeddingClassifier(width, len(shape.labels), config.dropout)
            self.classifier.requires_grad_(False)  # until the embedding is finished
        label_views = [1 / 3, 2 / 3] if isinstance(self.classifier, FullClassifier) else [1.0]
        self.register_buffer("tag_mix", torch.tensor([*self.embedder.mix, 0.0]))
        self.register_buffer("label_mix", torch.tensor([*label_views, 0.0]))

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

    def maps(self, regions: Tensor, whole: Tensor | None) -> Tensor:
        """[B, L, D]: where each tag looks."""
        width, in_summary = regions.shape[2], None
        end = self.summarize(regions, whole)[:, -width:]
        if end.shape[1] == width and torch.allclose(end, regions.mean(1), rtol=0.05, atol=0.05):
            in_summary = regions * self.standardize_summary.scale[-width:]
        return self.embedder.maps(self.see(regions, whole), in_summary)

    def parts(self, packed: Tensor) -> Outcome:
        """With logits as [B, views, n]. There are no labels unless they train alongside."""
        width, views = self.embedder.width, len(self.embedder.mix)
        end = width + views * len(self.shape.tags)
        tags, labels = packed[:, width:end], packed[:, end:]
        labels = labels.unflatten(1, (len(self.label_mix) - 1, labels.shape[1] // 2))
        return Outcome(packed[:, :width], tags.unflatten(1, (views, -1)), labels)

    def logits(self, packed: Tensor) -> Outcome:
        found = self.parts(packed)
        if isinstance(self.classifier, EmbeddingClassifier):
            labels = self.classifier(found.embedding.to(self.meanings.device))
            return found._replace(labels=labels.to(packed.device)[:, None])
        return found

    def outcome(self, packed: Tensor) -> Outcome:
        """With tags and labels as probabilities, [B, n]."""
        embedding, tags, labels = self.logits(packed)
        return Outcome(
            embedding, mixed(tags, self.tag_mix).sigmoid(), mixed(labels, self.label_mix).sigmoid()
        )


def mixed(views: Tensor, mix: Tensor) -> Tensor:
    mix = mix.to(views.device)
    return (views * mix[:-1, None]).sum(1) + mix[-1]


def calibrated(views: Tensor, truth: Tensor, mix: Tensor) -> Tensor:
    """The mix that makes `truth` likeliest, held near the given one when rows are few."""
    views, truth, mix = views.double(), truth.double(), mix.cpu().double()
    change = torch.zeros_like(mix, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=10, line_search_fn="strong_wolfe")

    def changed() -> Tensor:
        return torch.cat([mix[:-1] * change[:-1].exp(), mix[-1:] + change[-1:]])

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = nn.functional.binary_cross_entropy_with_logits(
            mixed(views, changed()), truth, reduction="sum"
        )
        total = (fit + 10 * (change[:-1] ** 2).sum() + change[-1] ** 2) / (1 + truth.sum())
        total.backward()
        return total

    optimizer.step(loss)
    return changed().detach()
