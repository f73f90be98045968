"""Each kernel beside the eager module that it stands in for, on the shapes that the presets use.

Weights and inputs are random. A time is the least CPU time of several calls on one thread, with
the two sides taking turns. `python -m benchmarks.kernels` runs this alone, and needs no data.
"""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import timm
import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from benchmarks.harness import Setting, agree, side
from vistaray.models.config import MOBILENET
from vistaray.models.devices import CPU
from vistaray.models.kernels.batch_norm import fold_norms
from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.evidence import ChunkedRegionEvidence, RegionEvidence
from vistaray.models.kernels.gru import BiGRU, Packing
from vistaray.models.kernels.inference import swap_layers
from vistaray.models.kernels.linear import FrozenDenseConv, FrozenLinear, Linear
from vistaray.models.kernels.stacked import StackedLinear
from vistaray.models.kernels.transformer import fuse_layers
from vistaray.models.kernels.winograd import WinogradConv
from vistaray.models.ragged import Ragged

FEWEST_CALLS = 7
SECONDS_A_CASE = 1.5  # quick cases get more calls
Work = Callable[[], Tensor]


class Case(NamedTuple):
    title: str
    kernel: Work
    eager: Work
    tolerance: float = 1e-3  # of the difference between the two, as a share of the result's length


def _trained(forward: Work, inputs: Sequence[Tensor]) -> Work:
    """A forward and a backward pass."""

    def both_passes() -> Tensor:
        output = forward()
        torch.autograd.grad(output, inputs, output.detach())
        return output.detach()

    return both_passes


def _frozen(title: str, kernel: nn.Module, eager: nn.Module, x: Tensor) -> Case:
    run = torch.inference_mode()(lambda module: module(x))
    return Case(title, partial(run, kernel), partial(run, eager))


def _photos(count: int, channels: int, side: int) -> Tensor:
    return torch.randn(count, channels, side, side).contiguous(memory_format=torch.channels_last)


def _for_inference(module: nn.Module) -> nn.Module:
    return module.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def _training_cases() -> Iterator[Case]:
    regions = torch.randn(64, 144, 384)
    ours = Linear(384, 128)
    eager = nn.Linear(384, 128)
    eager.load_state_dict(ours.state_dict())
    yield Case(
        "Linear, 64 photos x 144 regions, 384 to 128",
        _trained(partial(ours, regions), [*ours.parameters()]),
        _trained(partial(eager, regions), [*eager.parameters()]),
    )

    hidden = torch.randn(64, 144, 128, requires_grad=True)
    dropouts = [_trained(partial(kind(0.3), hidden), [hidden]) for kind in (Dropout, nn.Dropout)]
    # They drop different values, so only their spreads can agree.
    spreads = [lambda drop=drop: drop().ravel()[:50_000].std() for drop in dropouts]
    yield Case("Dropout, 64 x 144 x 128", *spreads, tolerance=0.03)

    tags = (torch.randn(1000, 128) / 10).requires_grad_()
    yield Case(
        "ChunkedRegionEvidence, 64 photos x 144 regions x 1,000 tags",
        _trained(partial(ChunkedRegionEvidence(), hidden, tags), [hidden, tags]),
        _trained(partial(RegionEvidence(), hidden, tags), [hidden, tags]),
    )

    stacked = StackedLinear(5, 128, 64)
    sentences = torch.randn(100, 5, 128, requires_grad=True)
    inputs = [sentences, *stacked.parameters()]
    yield Case(
        "StackedLinear, 100 sentences, 5 layers of 128 to 64",
        _trained(partial(stacked, sentences), inputs),
        _trained(partial(stacked._one_by_one, sentences), inputs),
    )

    lengths = np.random.default_rng(0).integers(1, 31, 300)
    packing = Packing.of(Ragged.from_lengths(lengths, np.arange(lengths.sum())), CPU)
    words = torch.randn(lengths.sum(), 200, requires_grad=True)
    gru = BiGRU(200, 50)
    inputs = [words, *gru.parameters()]
    yield Case(
        "BiGRU, 300 sentences of 1 to 30 words",
        _trained(partial(gru, words, packing), inputs),
        _trained(lambda: gru.library_pass(words[packing.item[0]], packing), inputs),
    )


def _convolution_cases() -> Iterator[Case]:
    for channels, size in ((128, 112), (256, 56), (512, 14)):
        conv = _for_inference(nn.Conv2d(channels, channels, 3, padding=1))
        title = f"WinogradConv, 4 photos, {channels} channels of {size} x {size}"
        yield _frozen(title, WinogradConv(conv), conv, _photos(4, channels, size))

    fc6 = _for_inference(nn.Conv2d(512, 4096, 7))
    dense = FrozenDenseConv(fc6)
    for count in (1, 32):
        title = f"FrozenDenseConv, fc6, {count} photo(s)"
        yield _frozen(title, dense, fc6, _photos(count, 512, 7))

    mobilenet = _for_inference(timm.create_model(MOBILENET, num_classes=0))
    folded = copy.deepcopy(mobilenet)
    fold_norms(folded)
    for count in (1, 16):
        title = f"fold_norms, MobileNetV3, {count} photo(s)"
        yield _frozen(title, _for_inference(folded), mobilenet, _photos(count, 3, 224))


def _transformer_cases() -> Iterator[Case]:
    """A fused layer multiplies as `FrozenLinear` does, so it has to beat that too."""
    dense = _for_inference(nn.Linear(384, 1536))
    for rows in (16, 8 * 145):
        title = f"FrozenLinear, {rows:,} tokens, 384 to 1,536"
        yield _frozen(title, FrozenLinear(dense), dense, torch.randn(rows, 384))

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 1}
    layers = {
        "DINOv2, 8 photos": (Block(384, 6, qkv_bias=True, init_values=0.5), (8, 145)),
        "E5, 16 tokens": (BertModel(BertConfig(**sizes)).encoder.layer[0], (1, 16)),
    }
    for name, (layer, tokens) in layers.items():
        eager = _for_inference(layer)
        fused = copy.deepcopy(eager)
        fuse_layers(fused, torch.float32)
        unfused = copy.deepcopy(eager)
        swap_layers(unfused)
        x = torch.randn(*tokens, 384)
        yield _frozen(f"FrozenLayer, {name}", fused, eager, x)
        yield _frozen(f"FrozenLayer, {name}, against FrozenLinear alone", fused, unfused, x)


def _cpu_ms(work: Work) -> float:
    started = time.process_time()
    work()
    return 1000 * (time.process_time() - started)


def _measure(case: Case) -> str:
    expected = case.eager()
    agree((case.kernel() - expected).norm() <= case.tolerance * expected.norm(), case.title)
    kernel_times, eager_times = [], []
    deadline = time.process_time() + SECONDS_A_CASE
    while len(kernel_times) < FEWEST_CALLS or time.process_time() < deadline:
        kernel_times.append(_cpu_ms(case.kernel))
        eager_times.append(_cpu_ms(case.eager))
    kernel = min(kernel_times)
    eager = min(eager_times)
    return f"{case.title}: {kernel:.2f} ms against {eager:.2f} ms, {eager / kernel:.2f}x"


def _measure_all() -> list[str]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = chain(_training_cases(), _convolution_cases(), _transformer_cases())
    return [_measure(case) for case in cases]


def run(setting: Setting | None = None) -> None:
    print("\n".join(side(_measure_all).value))


if __name__ == "__main__":
    run()
