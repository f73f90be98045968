"""A frozen 3 x 3 `nn.Conv2d` by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.
Along each axis a transform is a sparse sum of rows, which `embedding_bag` takes in one pass that
also does the padding, tiling and cropping.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.linear import FrozenProduct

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
NUMBERS_AT_ONCE = 1 << 17  # in each of the 36 planes, so that they stay in cache


class _Sums(NamedTuple):
    """A sparse matrix: each output row is a weighted sum of some of the input's rows."""

    sources: Tensor
    starts: Tensor
    weights: Tensor

    @classmethod
    def of(cls, sources: Tensor, weights: Tensor) -> "_Sums":
        """Both broadcast to [..., terms]. Terms of weight 0 are dropped."""
        sources, weights = (t.flatten(0, -2) for t in torch.broadcast_tensors(sources, weights))
        counts = (used := weights != 0).sum(1)
        return cls(sources[used], counts.cumsum(0) - counts, weights[used].float())

    def __call__(self, x: Tensor, row: int) -> Tensor:
        """`x` is read as rows of `row` numbers."""
        return F.embedding_bag(
            self.sources, x.view(-1, row), self.starts, mode="sum", per_sample_weights=self.weights
        )


def _band(strips: Tensor, height: int, width: int) -> tuple[_Sums, ...]:
    """The four sums for some strips, each one row of one photo's tiles: down and across on the way
    in, then down and across on the way out."""
    into, back, six = torch.tensor(_INPUT), torch.tensor(_OUTPUT), torch.arange(6)
    down, across, count = -(-height // 4), -(-width // 4), len(strips)
    y = (strips % down * 4 - 1)[:, None] + six  # [strips, 6]
    x = (torch.arange(across) * 4 - 1)[:, None] + six  # [tiles, 6]
    y_inside, x_inside = (y >= 0) & (y < height), (x >= 0) & (x < width)
    lines = torch.arange(6 * count).view(6, 1, count, 1)
    strip, row = y_inside[:, 1:5].nonzero()[:, None, :, None].unbind(2)
    column = torch.arange(width)
    return (
        _Sums.of((strips // down * height)[:, None] + y, into[:, None] * y_inside),
        _Sums.of(lines[..., None] * width + x, into[:, None, None] * x_inside),
        _Sums.of(lines[:, 0] + 6 * count * six, back[:, None, None]),
        _Sums.of(
            ((6 * row + six) * count + strip) * across + column[:, None] // 4, back[column % 4]
        ),
    )


@lru_cache(32)
def _bands(count: int, height: int, width: int, channels: int) -> list[tuple[_Sums, ...]]:
    strips = torch.arange(count * -(-height // 4))
    bands = min(len(strips), -(-len(strips) * width * channels // (4 * NUMBERS_AT_ONCE)))
    return [_band(some, height, width) for some in strips.tensor_split(bands)]


class WinogradConv(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        kernel = torch.tensor(_KERNEL_24THS) / 24
        planes = torch.kron(kernel, kernel) @ layer.weight.detach().reshape(-1, 9).T
        # Plane 7 reaches every output with weight 1, so it can carry the bias.
        self.products = [
            FrozenProduct(plane.view(layer.out_channels, -1), layer.bias if number == 7 else None)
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
        pixels, outputs, parts = x.permute(0, 2, 3, 1).contiguous(), self.outputs, []
        for down, across, back_down, back_across in _bands(count, height, width, channels):
            planes = across(down(pixels, width * channels), channels).view(36, -1, channels)
            products = torch.cat([f(plane) for f, plane in zip(self.products, planes, strict=True)])
            parts.append(back_across(back_down(products, -(-width // 4) * outputs), outputs))
        return torch.cat(parts).view(count, height, width, outputs).permute(0, 3, 1, 2)
