"""A frozen 3 x 3 `nn.Conv2d` by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.linear import frozen_product, linear

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
FEWEST_CHANNELS = 128  # below this the transforms cost more than they save
NUMBERS_AT_ONCE = 1 << 16  # in each of the 36 planes, so that they stay in cache


def _both_axes(matrix: list[list[int]]) -> Tensor:
    one = torch.tensor(matrix, dtype=torch.float32)
    return torch.kron(one, one)


class WinogradConv(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.into, self.back = _both_axes(_INPUT), _both_axes(_OUTPUT)
        planes = (_both_axes(_KERNEL_24THS) / 24**2) @ layer.weight.detach().reshape(-1, 9).T
        # Plane 7 reaches every output with weight 1, so it can carry the bias.
        self.products = [
            frozen_product(plane.view(layer.out_channels, -1), layer.bias if number == 7 else None)
            for number, plane in enumerate(planes)
        ]
        self.outputs = layer.out_channels

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
            and (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
            and layer.weight.dtype == torch.float32
            and layer.in_channels >= FEWEST_CHANNELS
        )

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        tiles = (
            padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        )  # [6, 6, N, y, x, C]
        down, across = tiles.shape[3:5]
        out = x.new_empty(count, down, 4, across, 4, self.outputs)
        photos = max(1, NUMBERS_AT_ONCE // (down * across * channels))
        for some, target in zip(tiles.split(photos, 2), out.split(photos), strict=True):
            planes = linear(self.into, some.reshape(36, -1).T).view(36, -1, channels)
            products = torch.stack(
                [product(plane) for product, plane in zip(self.products, planes, strict=True)]
            )
            pixels = linear(self.back, products.view(36, -1).T).view(
                4, 4, -1, down, across, self.outputs
            )
            target.copy_(pixels.permute(2, 3, 0, 4, 1, 5))
        return out.view(count, 4 * down, 4 * across, -1)[:, :height, :width].permute(0, 3, 1, 2)
