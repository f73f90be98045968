from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vistaray.models.devices import CPU
from vistaray.models.kernels import winograd
from vistaray.models.kernels.gru import BiGRU, Packing
from vistaray.models.kernels.linear import FrozenDenseConv, FrozenLinear, linear
from vistaray.models.kernels.winograd import WinogradConv
from vistaray.models.layers import Dropout
from vistaray.models.ragged import Ragged


def assert_same(ours, theirs, inputs, **tolerance):
    probe = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, **tolerance)
    gradients = [torch.autograd.grad((out * probe).sum(), inputs) for out in (ours, theirs)]
    torch.testing.assert_close(*gradients, **tolerance)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8))
def test_the_scan_matches_torchs_gru(lengths):
    torch.manual_seed(0)
    layer, x = BiGRU(3, 4).double(), torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    rows = torch.randint(5, (sum(lengths),))
    packing = Packing.of(Ragged.from_lengths(lengths, np.arange(sum(lengths))), CPU)
    one_by_one = torch.cat([layer.gru(part, layer.first)[0] for part in x[rows].split(lengths)])
    torch.testing.assert_close(layer.library_pass(x[rows[packing.item[0]]], packing), one_by_one)
    assert_same(layer(x, packing, rows), one_by_one, [x, *layer.parameters()])


@pytest.mark.parametrize(("inputs", "outputs"), [(300, 90), (90, 300)])
def test_linear_matches_torchs(inputs, outputs):
    torch.manual_seed(0)
    layer, x = nn.Linear(inputs, outputs), torch.randn(8, 100, inputs, requires_grad=True)
    assert_same(
        linear(x, layer.weight, layer.bias),
        layer(x),
        [x, *layer.parameters()],
        atol=2e-4,
        rtol=1e-4,
    )
    with torch.no_grad():
        torch.testing.assert_close(FrozenLinear(layer)(x), layer(x), atol=1e-5, rtol=1e-4)


@given(st.integers(1, 3), st.integers(1, 15), st.integers(1, 15), st.booleans())
@torch.no_grad()
def test_winograd_matches_torchs_convolution(count, height, width, bias):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(128, 24, 3, padding=1, bias=bias), torch.randn(count, 128, height, width)
    assert WinogradConv.suits(layer) and not WinogradConv.suits(
        nn.Conv2d(128, 24, 3, stride=2, padding=1)
    )
    with patch.object(winograd, "NUMBERS_AT_ONCE", 600):  # bands that end inside a photo
        torch.testing.assert_close(WinogradConv(layer)(x), layer(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", [3, 5])
@torch.no_grad()
def test_a_dense_convolution_matches_torchs(side):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(8, 6, 3), torch.randn(2, 8, side, side)
    torch.testing.assert_close(FrozenDenseConv(layer)(x), layer(x))


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = Dropout(0.3)(torch.ones(333, 301))
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert kept.mean() == pytest.approx(1, abs=0.01)
