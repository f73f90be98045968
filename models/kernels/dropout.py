"""`nn.Dropout` with a quarter of the random draws, which are most of its time on a CPU.

One draw gives 64 random bits, which are read as four 16-bit numbers. Each decides one value.
"""

import math

import torch
from torch import Tensor, nn

from vistaray.models.kernels.checks import switched_on

VALUES_PER_DRAW = 4
LEAST_INT64 = -(2**63)  # torch fills all 64 bits only when it is asked for this lower bound


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate and x.is_cpu and switched_on()):
            return nn.functional.dropout(x, self.rate, self.training)
        draws = torch.empty(math.ceil(x.numel() / VALUES_PER_DRAW), dtype=torch.int64)
        draws.random_(LEAST_INT64, None)
        noise = draws.view(torch.int16)[: x.numel()].view(x.shape)
        # The noise is even from -2^15 to 2^15, so a share `rate` of it lies below this.
        threshold = int((self.rate - 0.5) * 2**16)
        kept = (noise >= threshold).to(x.dtype)
        return x * kept.mul_(1 / (1 - self.rate))
