"""Small parts that both models use."""

import math

import numpy as np
import torch
from torch import Tensor, nn

MOST_ROWS_MEASURED = 8192  # so that a large table costs no more than a small one
# A feature that barely moves in training would explode when it moves later. So no spread counts as
# less than these shares of the average spread and of the average size, added together.
FLOOR_OF_SPREAD = 0.1
FLOOR_OF_SIZE = 0.02
LEAST_SPREAD = 1e-6  # for features that are all zero


class Standardize(nn.Module):
    """Zero mean and unit variance for each feature, as measured on training rows."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: np.ndarray, rows: np.ndarray, most: int = MOST_ROWS_MEASURED) -> None:
        """Measure on at most `most` of `rows`, evenly spaced."""
        rows = np.unique(rows)
        if len(rows) < 2:
            return
        stride = math.ceil(len(rows) / most)
        sample = torch.from_numpy(features[rows[::stride]]).float()
        spread, mean = torch.std_mean(sample.flatten(0, -2), 0)
        floor = FLOOR_OF_SPREAD * spread.mean() + FLOOR_OF_SIZE * mean.abs().mean() + LEAST_SPREAD
        self.mean = mean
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
