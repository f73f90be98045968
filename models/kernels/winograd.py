"""A frozen 3 x 3 `nn.Conv2d` by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

The output is cut into tiles of 4 x 4 pixels. Each depends on a patch of 6 x 6 input pixels. For one
input channel and one output channel, with * taken number by number:

    tile = OUTPUT @ ((KERNEL @ kernel @ KERNEL.T) * (INPUT @ patch @ INPUT.T)) @ OUTPUT.T

That is 36 multiplications where the direct way has 144. The matrices are those of Lavin and Gray,
"Fast Algorithms for Convolutional Neural Networks", 2015. The work goes in three stages:

1. Transform every patch. Number (i, j) of all the patches makes a *plane*, [tiles, channels].
2. Multiply each of the 36 planes by its own matrix of weights, which sums over the channels.
3. Transform the results back into tiles.

Stages 1 and 3 each run down the picture and then across it. In each of those four passes, a row of
the result is a weighted sum of a few rows of the input. `embedding_bag` computes just that, and by
its choice of rows it also does the padding, the tiling and the cropping.

A *strip* is one row of one photo's tiles. A *band* is as many strips as fit in the cache together.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.linear import FrozenProduct

TILE = 4
PATCH = 6
PLANES = PATCH * PATCH
INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
KERNEL_TIMES_24 = [
    [6, 0, 0],
    [-4, -4, -4],
    [-4, 4, -4],
    [1, 2, 4],
    [1, -2, 4],
    [0, 0, 24],
]
OUTPUT = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]
# Column 1 of OUTPUT is all ones, so what is added to plane (1, 1) is added to every pixel.
BIAS_PLANE = 1 * PATCH + 1
FEWEST_CHANNELS = 128  # below this the transforms cost more than they save
NUMBERS_AT_ONCE = 1 << 17  # in each plane of a band, so that they stay in the cache


class _RowSums(NamedTuple):
    """A sparse matrix: each row of its result is a weighted sum of some rows of its input."""

    sources: Tensor  # the input row of each term
    starts: Tensor  # the first term of each sum
    weights: Tensor  # of each term

    @classmethod
    def of(cls, sources: Tensor, weights: Tensor) -> "_RowSums":
        """Both broadcast to [..., terms], and the leading axes give the order of the sums. A term
        of weight 0 is dropped, so its source need not exist."""
        sources, weights = torch.broadcast_tensors(sources, weights)
        used = weights != 0
        counts = used.sum(-1).flatten()
        starts = counts.cumsum(0) - counts
        return cls(sources[used], starts, weights[used].float())

    def __call__(self, x: Tensor, row_length: int) -> Tensor:
        rows = x.view(-1, row_length)
        return F.embedding_bag(
            self.sources, rows, self.starts, mode="sum", per_sample_weights=self.weights
        )


def _tiles(pixels: int) -> int:
    return math.ceil(pixels / TILE)


def _row_numbers(*shape: int) -> Tensor:
    """The number of each row in an array whose rows are laid out in this shape."""
    return torch.arange(math.prod(shape)).view(shape)


def _patch_pixels(tiles: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Along one axis of `size` pixels: the six that each tile reads, and whether each exists. A
    patch starts one pixel before its tile, and those outside are the padding's zeros."""
    pixels = (tiles * TILE - 1)[:, None] + torch.arange(PATCH)
    return pixels, (pixels >= 0) & (pixels < size)


def _input_down(strips: Tensor, height: int) -> _RowSums:
    """From rows [photo, y] to rows [i, strip]. A row is a whole line of pixels."""
    photos = strips // _tiles(height)
    y, inside = _patch_pixels(strips % _tiles(height), height)  # [strip, term]
    sources = photos[:, None] * height + y
    weights = torch.tensor(INPUT)[:, None] * inside  # [i, strip, term]
    return _RowSums.of(sources, weights)


def _input_across(strip_count: int, width: int) -> _RowSums:
    """From rows [i, strip, x] to rows [i, j, strip, tile]. A row is one pixel's channels."""
    x, inside = _patch_pixels(torch.arange(_tiles(width)), width)  # [tile, term]
    line_starts = _row_numbers(PATCH, strip_count) * width  # [i, strip]
    sources = line_starts[:, None, :, None, None] + x  # [i, 1, strip, tile, term]
    weights = torch.tensor(INPUT)[:, None, None] * inside  # [j, 1, tile, term]
    return _RowSums.of(sources, weights)


def _output_down(strip_count: int) -> _RowSums:
    """From rows [i, j, strip] to rows [line, j, strip], where `line` is one of a tile's four. A
    row is the channels of all of a strip's tiles."""
    sources = _row_numbers(PATCH, PATCH, strip_count).permute(1, 2, 0)  # [j, strip, i]
    weights = torch.tensor(OUTPUT)[:, None, None]  # [line, 1, 1, i]
    return _RowSums.of(sources, weights)


def _output_across(strips: Tensor, height: int, width: int) -> _RowSums:
    """From rows [line, j, strip, tile] to rows [photo, y, x]. A row is one pixel's channels."""
    numbers = _row_numbers(TILE, PATCH, len(strips), _tiles(width))
    numbers = numbers.permute(2, 0, 3, 1)  # [strip, line, tile, j]
    # A photo's last tiles may reach past its edges. Those pixels are not computed.
    y = (strips % _tiles(height) * TILE)[:, None] + torch.arange(TILE)  # [strip, line]
    lines = numbers[y < height]  # [line of a photo, tile, j]
    x = torch.arange(width)
    sources = lines[:, x // TILE]  # [line of a photo, x, j]
    weights = torch.tensor(OUTPUT)[x % TILE]  # [x, j]
    return _RowSums.of(sources, weights)


class _Band(NamedTuple):
    input_down: _RowSums
    input_across: _RowSums
    output_down: _RowSums
    output_across: _RowSums


@lru_cache(32)  # VGG-16 has five shapes, for each size of batch
def _bands(photos: int, channels: int, height: int, width: int) -> list[_Band]:
    every_strip = torch.arange(photos * _tiles(height))
    numbers_in_a_plane = len(every_strip) * width / TILE * channels
    band_count = min(len(every_strip), math.ceil(numbers_in_a_plane / NUMBERS_AT_ONCE))
    return [
        _Band(
            _input_down(strips, height),
            _input_across(len(strips), width),
            _output_down(len(strips)),
            _output_across(strips, height, width),
        )
        for strips in every_strip.tensor_split(band_count)
    ]


class WinogradConv(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.out_channels = layer.out_channels
        transform = torch.tensor(KERNEL_TIMES_24) / 24
        kernels = layer.weight.detach().reshape(-1, 3 * 3)
        # The Kronecker product transforms both axes of a flattened kernel at once.
        weights = torch.kron(transform, transform) @ kernels.T
        weights = weights.view(PLANES, layer.out_channels, layer.in_channels)
        self.products = [
            FrozenProduct(weight, layer.bias if plane == BIAS_PLANE else None)
            for plane, weight in enumerate(weights)
        ]

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and layer.kernel_size == (3, 3)
            and layer.stride == (1, 1)
            and layer.padding == (1, 1)
            and layer.padding_mode == "zeros"
            and layer.dilation == (1, 1)
            and layer.groups == 1
            and layer.weight.dtype == torch.float32
            and layer.in_channels >= FEWEST_CHANNELS
        )

    def forward(self, x: Tensor) -> Tensor:
        photos, channels, height, width = x.shape
        pixels = x.permute(0, 2, 3, 1).contiguous()
        parts = [self._convolve(pixels, band) for band in _bands(photos, channels, height, width)]
        result = torch.cat(parts).view(photos, height, width, self.out_channels)
        return result.permute(0, 3, 1, 2)

    def _convolve(self, pixels: Tensor, band: _Band) -> Tensor:
        """From all of [photos, height, width, channels] to one band's [pixels, out_channels]."""
        _, _, width, channels = pixels.shape
        # One name for every stage, so that each one's memory is free for the next but one.
        x = band.input_down(pixels, width * channels)
        x = band.input_across(x, channels).view(PLANES, -1, channels)
        x = torch.cat([product(plane) for product, plane in zip(self.products, x, strict=True)])
        x = band.output_down(x, _tiles(width) * self.out_channels)
        return band.output_across(x, self.out_channels)
