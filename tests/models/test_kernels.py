from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.models.vision_transformer import Block
from torch import nn
from transformers import BertConfig, BertModel

from vistaray.models.devices import CPU
from vistaray.models.kernels import winograd
from vistaray.models.kernels.batch_norm import fold_norms
from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.gru import BiGRU, Packing
from vistaray.models.kernels.linear import FrozenDenseConv, FrozenLinear, FrozenProduct, linear
from vistaray.models.kernels.transformer import FrozenLayer, fuse_layers
from vistaray.models.kernels.winograd import WinogradConv
from vistaray.models.ragged import Ragged


@pytest.fixture(params=[False, True], ids=["avx2", "avx512"])
def either_library(request, monkeypatch):
    monkeypatch.setattr("vistaray.models.kernels.linear.AVX512", request.param)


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
def test_linear_matches_torchs(inputs, outputs, either_library):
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


@pytest.mark.parametrize(
    ("options", "fused"), [({}, True), ({"init_values": 0.5}, True), ({"qk_norm": True}, False)]
)
@torch.no_grad()
def test_a_fused_layer_matches_timms_block_or_leaves_it(options, fused, either_library):
    torch.manual_seed(0)
    block, x = Block(32, 4, qkv_bias=True, **options).eval(), torch.randn(3, 7, 32)
    for weight in block.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    expected = block(x)
    fuse_layers(block, torch.float32)
    assert isinstance(block.forward, FrozenLayer) == fused
    torch.testing.assert_close(block(x), expected, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_fused_layers_match_berts_with_padding(either_library):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    bert = BertModel(BertConfig(num_hidden_layers=2, **sizes)).eval()
    for weight in bert.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    given = torch.randint(100, (3, 7)), torch.arange(7) < torch.tensor([[7], [4], [1]])
    expected = bert(*given, output_hidden_states=True).hidden_states
    fuse_layers(bert, torch.float32)
    assert all(isinstance(layer.forward, FrozenLayer) for layer in bert.encoder.layer)
    found = bert(*given, output_hidden_states=True).hidden_states
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("name", ["mobilenetv3_small_100", "tf_efficientnetv2_b0", "mixnet_s"])
def test_folded_norms_match_timms_blocks(name):
    def norms():
        return [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]

    torch.manual_seed(0)
    model, x = timm.create_model(name).double(), torch.randn(4, 3, 64, 64).double()
    for norm in (before := norms()):
        norm.momentum = 1
        norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(0, 0.3)
    model(x)  # sets the running statistics
    expected = model.eval()(x)
    fold_norms(model)
    assert len(norms()) < len(before)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("rows", [1, 300])
@torch.no_grad()
def test_a_frozen_product_matches_torchs_on_either_library(rows, either_library):
    torch.manual_seed(0)
    layer, x, residual = nn.Linear(24, 40), torch.randn(2, rows, 24), torch.randn(2, rows, 40)
    product, expected = FrozenProduct(layer.weight, layer.bias), layer(x)
    torch.testing.assert_close(
        [product(x), product.plus(x, residual), product.gelu(x)],
        [expected, expected + residual, nn.functional.gelu(expected)],
    )


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = Dropout(0.3)(torch.ones(333, 301))
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert kept.mean() == pytest.approx(1, abs=0.01)
