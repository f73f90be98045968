"""The default preset's embedder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.dman.baselines import ridge_weights
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Embedder, Seen, Shape
from vistaray.models.kernels.linear import Linear, linear
from vistaray.models.layers import Dropout

SCORES_AT_ONCE = 1 << 20


class TagVectors(nn.Module):
    """A vector for each tag: mostly a function of its meaning, so rare tags learn from their
    kin."""

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        self.shared = Linear(shape.meaning_width, width) if shape.meaning_width else None
        self.own = nn.Parameter(torch.randn(len(shape.tags), width) * 0.02)

    def forward(self, meanings: Tensor) -> Tensor:
        return self.own + self.shared(meanings) if self.shared else self.own


class SharpEmbedder(Embedder):
    """Three views of the tags. In the first, a tag's evidence is that of its best regions, with no
    tanh to flatten it, so the maps are sharp. The second only teaches the trunk, from which the
    embedding comes. The third is ridge regression, which learns rare tags better than descent."""

    mix = (1.0, 0.0, 2.5)
    trained_views = 2
    prior: Tensor
    ridge: Tensor

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        size, self.width, self.attention = config.hidden_size, config.second_size, config.attention
        self.region = Linear(shape.region_width, size)
        self.trunk = Linear(shape.summary_width + size, 2 * size)
        self.embed = Linear(2 * size, self.width)
        self.local_tags, self.whole_tags = TagVectors(shape, size), TagVectors(shape, 2 * size)
        self.bias = nn.Parameter(torch.zeros(2, len(shape.tags)))
        self.register_buffer("prior", torch.zeros(len(shape.tags)))
        self.register_buffer("ridge", torch.zeros(shape.summary_width, len(shape.tags)))
        self.dropout = Dropout(config.dropout)

    def start_from(self, summaries: Tensor, tags: Tensor) -> None:
        rates = (tags.sum(0) + 1) / (len(tags) + 2)
        self.prior = torch.logit(rates)
        self.ridge = ridge_weights(summaries, (tags - rates) / rates.sqrt(), 1.0)

    def _regions(self, seen: Seen) -> Tensor:
        h = F.gelu(self.region(seen.regions))  # [B, D, H]
        return h * self.dropout(torch.ones_like(h[:, :1]))

    def _evidence(self, h: Tensor, tags: Tensor) -> Tensor:
        """[B, L]. A CPU takes a few photos at a time, so that [photos, D, L] stays in cache."""
        h = h if self.attention else h.mean(1, keepdim=True)
        photos = max(1, SCORES_AT_ONCE // (h.shape[1] * len(tags))) if h.is_cpu else len(h)
        return torch.cat([log_mean_exp(linear(some, tags)) for some in h.split(photos)])

    def maps(self, seen: Seen, in_summary: Tensor | None = None) -> Tensor:
        """Each region's evidence in both views that count. It is blurred, because a transformer's
        patches just outside an object see that object too, and would often hold the peak."""
        if not self.attention:
            return super().maps(seen)
        z = linear(self._regions(seen), self.local_tags(seen.meanings))  # [B, D, L]
        if in_summary is not None:
            z = z + self.mix[2] * in_summary @ self.ridge[-in_summary.shape[2] :]
        z, side = (z - z.mean(1, keepdim=True)).mT, math.isqrt(z.shape[1])
        if side**2 == z.shape[2] and side > 2:
            near = (torch.arange(side)[:, None] - torch.arange(side)).abs().to(z)
            blur = (2 - near).clamp(min=0) / 4  # 1/4, 1/2, 1/4
            z = z @ torch.kron(blur, blur)
        return torch.softmax(z, 2)

    def forward(self, seen: Seen) -> tuple[Tensor, Tensor]:
        h = self._regions(seen)
        local = self._evidence(h, self.local_tags(seen.meanings))
        trunk = self.dropout(torch.cat([seen.summary, h.amax(1)], 1))
        trunk = self.dropout(F.gelu(self.trunk(trunk)))
        views = local, linear(trunk, self.whole_tags(seen.meanings))
        logits = torch.stack(views, 1) + self.bias + self.prior
        logits = torch.cat([logits, (seen.summary @ self.ridge)[:, None]], 1)
        return F.normalize(self.embed(trunk)), logits


class _LogMeanExp(torch.autograd.Function):
    """Its gradient is the softmax, which the forward pass has all but computed already."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, z: Tensor) -> Tensor:
        top = z.amax(1, keepdim=True)
        weights = (z - top).clamp_(min=-60).mul_(math.log2(math.e)).exp2_()  # quicker than exp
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
