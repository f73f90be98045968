"""Small parts that both models use."""

import numpy as np
import torch
from torch import Tensor, nn


class Dropout(nn.Module):
    """`nn.Dropout`. On the CPU one random draw masks four values, which is several times faster."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate and x.is_cpu):
            return nn.functional.dropout(x, self.rate, self.training)
        noise = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        keep = noise.view(torch.int16)[: x.numel()].view(x.shape) >= int((self.rate - 0.5) * 2**16)
        return x * keep.to(x.dtype).mul_(1 / (1 - self.rate))


class Standardize(nn.Module):
    """Zero mean and unit variance for each feature, as measured on training rows."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: np.ndarray, rows: np.ndarray, most: int = 8192) -> None:
        """Measure on evenly spaced `rows`, so that a large table costs no more than a small one."""
        rows = np.unique(rows)
        if len(rows) > 1:
            sample = torch.from_numpy(features[rows[:: -(-len(rows) // most)]]).float()
            spread, self.mean = torch.std_mean(sample.flatten(0, -2), 0)
            # The floor keeps a feature that barely moves in training from exploding later.
            floor = 0.1 * spread.mean() + 0.02 * self.mean.abs().mean() + 1e-6
            self.scale = 1 / spread.clamp(min=floor)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(-self.mean * self.scale, x, self.scale)


def segment_sum(values: Tensor, owners: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, owners, values)


def segment_softmax(scores: Tensor, owners: Tensor, count: int) -> Tensor:
    """Softmax along dimension 0, separately over the items of each of `count` owners."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    index = owners.view(-1, *[1] * (scores.ndim - 1)).expand_as(scores)
    top = scores.new_zeros(count, *scores.shape[1:])
    top.scatter_reduce_(0, index, scores.detach(), "amax", include_self=False)
    weights = (scores - top[owners]).exp()
    return weights / segment_sum(weights, owners, count).index_select(0, owners)
