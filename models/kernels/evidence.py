"""Each tag's evidence in a photo: a soft maximum of its scores over the photo's regions."""

import math

import torch
from torch import Tensor, nn

from vistaray.models.kernels.checks import switched_on
from vistaray.models.kernels.linear import linear

SCORES_AT_ONCE = 1 << 20  # 4 MB of float32, which stays in a processor's cache
LOWEST_EXPONENT = -60  # adds nothing to a sum of at least 1; far lower ones are slow subnormals


class RegionEvidence(nn.Module):
    """From regions [B, D, H] and tag vectors [L, H] to log mean exp(region · tag), [B, L]."""

    def forward(self, regions: Tensor, tags: Tensor) -> Tensor:
        scores = linear(regions, tags)
        return scores.logsumexp(1) - math.log(scores.shape[1])


class ChunkedRegionEvidence(RegionEvidence):
    """The same. A CPU takes a few photos at a time, so that their scores stay in cache."""

    def forward(self, regions: Tensor, tags: Tensor) -> Tensor:
        if not switched_on():
            return super().forward(regions, tags)
        photos_at_once = len(regions)
        if regions.is_cpu:
            scores_per_photo = regions.shape[1] * len(tags)
            photos_at_once = max(1, SCORES_AT_ONCE // scores_per_photo)
        chunks = regions.split(photos_at_once)
        return torch.cat([_LogMeanExp.apply(linear(chunk, tags)) for chunk in chunks])


class _LogMeanExp(torch.autograd.Function):
    """Over dimension 1. Its gradient is the softmax, which the forward pass has all but computed
    already; `logsumexp` would take every exponential a second time."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, scores: Tensor) -> Tensor:
        top = scores.amax(1, keepdim=True)
        exponents = (scores - top).clamp_(min=LOWEST_EXPONENT)
        weights = exponents.mul_(math.log2(math.e)).exp2_()  # exp2 is quicker than exp
        total = weights.sum(1, keepdim=True)
        ctx.save_for_backward(weights, total)
        mean = total / scores.shape[1]
        return (top + mean.log()).squeeze(1)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> Tensor:
        weights, total = ctx.saved_tensors  # type: ignore[attr-defined]
        return weights * (grad[:, None] / total)
