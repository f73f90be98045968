"""Kernels give way to eager torch when they are switched off, fail or answer wrongly."""

import copy

import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from vistaray.models.devices import CPU
from vistaray.models.kernels import checks
from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.gru import BiGRU, Packing
from vistaray.models.kernels.inference import ready_for_inference
from vistaray.models.kernels.linear import AVAILABLE, linear
from vistaray.models.kernels.transformer import FrozenLayer
from vistaray.models.ragged import Ragged

needs_onednn = pytest.mark.skipif(not AVAILABLE, reason="this torch lacks oneDNN or MKL")


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(checks, "_verdicts", {})
    monkeypatch.setattr("vistaray.models.kernels.linear.AVX512", AVAILABLE)
    monkeypatch.delenv(checks.SWITCH, raising=False)
    torch.manual_seed(0)


class Operators(TorchDispatchMode):
    """Lists the operators that run. One may be made to fail or to answer wrongly, as it might in
    another version of torch."""

    def __init__(self, broken="nothing", fault=None):
        super().__init__()
        self.broken = broken
        self.fault = fault
        self.ran = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.ran.append(str(operator))
        result = operator(*args, **kwargs or {})
        if self.broken not in str(operator):
            return result
        if self.fault == "error":
            raise RuntimeError("no such operator")
        return result.mul_(1.05)

    def count(self, name):
        return sum(name in operator for operator in self.ran)


class Encoder(nn.Module):
    """Has a layer for the Winograd, transformer and linear kernels."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(128, 32, 3, padding=1)
        self.block = Block(32, 4, qkv_bias=True)
        self.head = nn.Linear(32, 8)

    def forward(self, x):
        return self.head(self.block(self.conv(x).flatten(2).mT))


def encoder_results():
    eager = Encoder().eval().requires_grad_(False)
    ours = copy.deepcopy(eager)
    ready_for_inference(ours, CPU, torch.float32)
    x = torch.randn(2, 128, 5, 5)
    return ours(x), eager(x)


def with_gradients(results, inputs):
    return [(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in results]


def linear_results():
    x = torch.randn(800, 300, requires_grad=True)
    weight = (torch.randn(90, 300) / 100).requires_grad_()
    return with_gradients([linear(x, weight), F.linear(x, weight)], [x, weight])


def gru_results():
    layer = BiGRU(3, 4)
    x = torch.randn(6, 3, requires_grad=True)
    packing = Packing.of(Ragged.of([[0, 1], [2, 3, 4, 5]]), CPU)
    results = [layer(x, packing), layer.library_pass(x[packing.item[0]], packing)]
    return with_gradients(results, [x, *layer.parameters()])


def dropout_results():
    results = []
    for layer in (Dropout(0.3), nn.Dropout(0.3)):
        torch.manual_seed(0)
        results.append(layer(torch.ones(100)))
    return results


PRIVATE = [
    pytest.param(encoder_results, "mkldnn._linear_pointwise.default", marks=needs_onednn),
    pytest.param(encoder_results, "mkldnn._linear_pointwise.binary", marks=needs_onednn),
    pytest.param(linear_results, "mkldnn._linear_pointwise.default", marks=needs_onednn),
    (gru_results, "sigmoid_backward.grad_input"),
]


@pytest.mark.parametrize(("results", "operator"), PRIVATE)
def test_a_sound_kernel_is_checked_once_and_then_used(results, operator, caplog):
    counts = []
    for _ in range(3):
        with Operators() as operators:
            torch.testing.assert_close(*results(), atol=1e-3, rtol=1e-3)
        counts.append(operators.count(operator))
    assert counts[0] > counts[1] == counts[2] > 0
    assert not caplog.records


@pytest.mark.parametrize("fault", ["error", "wrong answer"])
@pytest.mark.parametrize(("results", "operator"), PRIVATE)
def test_a_broken_operator_gives_way_to_eager_and_says_so_once(results, operator, fault, caplog):
    for _ in range(2):
        with Operators(operator, fault):
            torch.testing.assert_close(*results(), atol=0, rtol=0)
    (record,) = caplog.records
    assert ("no such operator" if fault == "error" else "results differ") in record.message


@pytest.mark.parametrize("results", [encoder_results, linear_results, gru_results, dropout_results])
def test_the_switch_leaves_only_eager_torch(results, monkeypatch):
    monkeypatch.setenv("VISTARAY_EAGER", "1")
    with Operators() as operators:
        torch.testing.assert_close(*results(), atol=0, rtol=0)
    assert not operators.count("mkldnn") and not operators.count("sigmoid_backward.grad_input")


@needs_onednn
def test_a_layer_that_timm_has_changed_is_not_fused(monkeypatch, caplog):
    monkeypatch.setattr(Block, "forward", lambda self, x: x + self.mlp(self.norm2(x)))
    block = Block(32, 4, qkv_bias=True).eval().requires_grad_(False)
    ready_for_inference(block, CPU, torch.float32)
    assert not isinstance(block.forward, FrozenLayer)
    assert "the fused Block" in caplog.text


def test_a_check_draws_no_random_numbers():
    """Or the first step of a process would differ from the same step in a resumed run."""
    layer = BiGRU(3, 4)
    encoder = Encoder().eval().requires_grad_(False)
    state = torch.get_rng_state()
    layer(torch.ones(2, 3), Packing.of(Ragged.of([[0, 1]]), CPU))
    linear(torch.ones(800, 300), torch.ones(90, 300))
    ready_for_inference(encoder, CPU, torch.float32)
    assert checks._verdicts and all(checks._verdicts.values())
    assert torch.equal(torch.get_rng_state(), state)
