"""From a photo's D regions to an embedding, L tag logits, and where each tag looks.

A *view* is one estimate of the logits. An embedder may give several, which the network mixes.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vistaray.models.dman.config import DmanConfig
from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.linear import Linear


@dataclass
class Shape:
    """What the data decides about the network."""

    tags: list[str]
    labels: list[str]
    region_width: int
    whole_width: int  # 0 if the photo's own vector is not used
    meaning_width: int  # of the tags' text features; 0 if there are none

    @property
    def summary_width(self) -> int:
        return self.whole_width or self.region_width


class PhotoBatch(NamedTuple):
    """A batch of photos, as the embedders and the classifier take it."""

    regions: Tensor  # [B, D, M]
    summary: Tensor  # [B, width]: the photo's own vector, or else its mean region; standardised
    meanings: Tensor  # [L, width]: the tags' text features


class Embedder(nn.Module):
    """`forward` gives the embedding [B, width] and tag logits [B, views, L]."""

    width: int
    view_weights: tuple[float, ...] = (1.0,)  # in the tags' final logits, before calibration
    trained_views = 1  # this many of the views, from the first, get the tag loss
    reads_summary = True

    def maps(self, photos: PhotoBatch, summary_terms: Tensor | None = None) -> Tensor:
        """[B, L, D], summing to 1 over regions. Without attention, every region counts alike.

        If the summary ends with the regions' mean, `summary_terms` [B, D, M] holds each region's
        term in that mean.
        """
        count, regions = photos.regions.shape[:2]
        return photos.regions.new_full((count, len(photos.meanings), regions), 1 / regions)

    def distances(self, embedding: Tensor, tags: Tensor) -> Tensor:
        """[B, L] squared distances to each tag's one-hot query, in the space of tag confidences."""
        return (tags**2).sum(1, keepdim=True) - 2 * tags + 1


class RegionDropout(Dropout):
    """For [B, D, H]. A photo loses the same channels in all of its regions: neighbouring regions
    are so alike that they would fill in for each other."""

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(torch.ones_like(x[:, :1]))


class LocallyConnected(nn.Module):
    """A linear layer for each tag, with its own weights: [L, B, inputs] to [L, B, outputs]."""

    def __init__(self, tags: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(tags, inputs, outputs).uniform_(-1, 1) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(tags, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class PaperEmbedder(Embedder):
    """Huang et al., 2017. The embedding is Y, the tags' confidences."""

    reads_summary = False

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        self.width = len(shape.tags)
        self.score = Linear(shape.region_width, self.width) if config.attention else None
        sizes = shape.region_width, config.hidden_size, config.second_size, 1
        self.stack = nn.ModuleList(LocallyConnected(self.width, *pair) for pair in pairwise(sizes))
        self.dropout = Dropout(config.dropout)

    def maps(self, photos: PhotoBatch, summary_terms: Tensor | None = None) -> Tensor:
        if self.score is None:
            return super().maps(photos)
        z = torch.tanh(self.score(photos.regions))  # [B, D, L]
        return torch.softmax(z, 1).mT

    def forward(self, photos: PhotoBatch) -> tuple[Tensor, Tensor]:
        if self.score is None:
            u = photos.regions.mean(1).expand(self.width, -1, -1)
        else:
            a = self.maps(photos)
            u = (a @ photos.regions).transpose(0, 1)  # [L, B, M]
        for layer in self.stack[:-1]:
            u = self.dropout(torch.relu(layer(u)))
        logits = self.stack[-1](u).squeeze(2).T  # [B, L]
        return torch.sigmoid(logits), logits[:, None]
