"""Several `nn.Linear` layers of one size, run as one product.

Small layers leave a GPU waiting for the host to launch each. Stacking VistaNet's five heads
takes a training step from over 900 kernels to under 350, which a test on the pretend card holds.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.checks import switched_on
from vistaray.models.kernels.linear import linear


class StackedLinear(nn.Linear):
    """The layers' weights lie one under another, and so do their biases."""

    def __init__(self, layers: int, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, layers * outputs, bias)
        self.layers = layers

    def forward(self, input: Tensor) -> Tensor:
        """From [..., layers, inputs] to [..., layers, outputs]. An input that all the layers share
        may be given once, as [..., 1, inputs]."""
        if not switched_on():
            return self._one_by_one(input)
        if input.shape[-2] == 1:
            joined = linear(input.squeeze(-2), self.weight, self.bias)
            return joined.unflatten(-1, (self.layers, -1))
        weights = self.weight.unflatten(0, (self.layers, -1))  # [layers, outputs, inputs]
        columns = input.flatten(0, -3).permute(1, 2, 0)  # [layers, inputs, items]
        if self.bias is None:
            product = torch.bmm(weights, columns)
        else:
            product = torch.baddbmm(self.bias.view(self.layers, -1, 1), weights, columns)
        return product.permute(2, 0, 1).contiguous().unflatten(0, input.shape[:-2])

    def _one_by_one(self, input: Tensor) -> Tensor:
        inputs = input.expand(*input.shape[:-2], self.layers, -1).unbind(-2)
        weights = self.weight.chunk(self.layers)
        biases = [None] * self.layers if self.bias is None else self.bias.chunk(self.layers)
        return torch.stack(list(map(F.linear, inputs, weights, biases)), -2)
