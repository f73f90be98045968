"""From a photo's D regions to an embedding, L tag logits, and where each tag looks."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.dman.config import DmanConfig
from vistaray.models.kernels.linear import Linear, linear
from vistaray.models.layers import Dropout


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


class Seen(NamedTuple):
    """A batch of photos, as the embedders and the classifier take it."""

    regions: Tensor  # [B, D, M]
    summary: Tensor  # [B, width]: the photo's own vector, or else its mean region; standardised
    meanings: Tensor  # [L, width]


class Embedder(nn.Module):
    """`forward` gives the embedding [B, width] and tag logits [B, views, L]."""

    width: int
    views = 1

    def maps(self, seen: Seen) -> Tensor:
        """[B, L, D], summing to 1 over regions. Without attention, every region counts alike."""
        count, regions = seen.regions.shape[:2]
        return seen.regions.new_full((count, len(seen.meanings), regions), 1 / regions)

    def distances(self, embedding: Tensor, tags: Tensor) -> Tensor:
        """[B, L] squared distances to each tag's one-hot query, in the space of tag confidences."""
        return (tags**2).sum(1, keepdim=True) - 2 * tags + 1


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

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        self.width = len(shape.tags)
        self.score = Linear(shape.region_width, self.width) if config.attention else None
        sizes = shape.region_width, config.hidden_size, config.second_size, 1
        self.stack = nn.ModuleList(LocallyConnected(self.width, *pair) for pair in pairwise(sizes))
        self.dropout = Dropout(config.dropout)

    def maps(self, seen: Seen) -> Tensor:
        if self.score is None:
            return super().maps(seen)
        return torch.softmax(torch.tanh(self.score(seen.regions)), 1).mT

    def forward(self, seen: Seen) -> tuple[Tensor, Tensor]:
        if self.score is None:
            u = seen.regions.mean(1).expand(self.width, -1, -1)
        else:
            u = (self.maps(seen) @ seen.regions).transpose(0, 1)  # [L, B, M]
        for layer in self.stack[:-1]:
            u = self.dropout(torch.relu(layer(u)))
        logits = self.stack[-1](u).squeeze(2).T  # [B, L]
        return torch.sigmoid(logits), logits[:, None]


class TagVectors(nn.Module):
    """A vector for each tag: mostly a function of its meaning, so rare tags learn from their kin."""

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        self.shared = Linear(shape.meaning_width, width) if shape.meaning_width else None
        self.own = nn.Parameter(torch.randn(len(shape.tags), width) * 0.02)

    def forward(self, meanings: Tensor) -> Tensor:
        return self.own + self.shared(meanings) if self.shared else self.own


class SharpEmbedder(Embedder):
    """Two views of the tags, each with its own loss. In one, a tag's evidence is that of its best
    regions, with no tanh to flatten it, so the maps are sharp. The other sees the whole photo."""

    views = 2
    prior: Tensor

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        size, self.width, self.attention = config.hidden_size, config.second_size, config.attention
        self.region = Linear(shape.region_width, size)
        self.trunk = Linear(shape.summary_width + size, 2 * size)
        self.embed = Linear(2 * size, self.width)
        self.local_tags, self.whole_tags = TagVectors(shape, size), TagVectors(shape, 2 * size)
        self.bias = nn.Parameter(torch.zeros(2, len(shape.tags)))
        self.register_buffer("prior", torch.zeros(len(shape.tags)))
        self.dropout = Dropout(config.dropout)

    def _evidence(self, seen: Seen) -> tuple[Tensor, Tensor]:
        h = F.gelu(self.region(seen.regions))  # [B, D, H]
        h = h * self.dropout(torch.ones_like(h[:, :1]))
        looked_at = h if self.attention else h.mean(1, keepdim=True)
        return h, linear(looked_at, self.local_tags(seen.meanings))  # [B, D, L]

    def maps(self, seen: Seen) -> Tensor:
        return torch.softmax(self._evidence(seen)[1], 1).mT if self.attention else super().maps(seen)

    def forward(self, seen: Seen) -> tuple[Tensor, Tensor]:
        h, z = self._evidence(seen)
        trunk = self.dropout(torch.cat([seen.summary, h.amax(1)], 1))
        trunk = self.dropout(F.gelu(self.trunk(trunk)))
        views = log_mean_exp(z), linear(trunk, self.whole_tags(seen.meanings))
        logits = torch.stack(views, 1) + self.bias + self.prior
        return F.normalize(self.embed(trunk)), logits


class _LogMeanExp(torch.autograd.Function):
    """Its gradient is the softmax, which the forward pass has all but computed already."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, z: Tensor) -> Tensor:
        top = z.amax(1, keepdim=True)
        weights = (z - top).clamp_(min=-60).exp_()
        total = weights.sum(1, keepdim=True)
        ctx.save_for_backward(weights, total)
        return (top + (total / z.shape[1]).log()).squeeze(1)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> Tensor:
        weights, total = ctx.saved_tensors  # type: ignore[attr-defined]
        return weights * (grad[:, None] / total)


def log_mean_exp(z: Tensor) -> Tensor:
    """A soft maximum over regions: Σ a z plus the entropy of a = softmax(z), up to a constant."""
    return _LogMeanExp.apply(z)
