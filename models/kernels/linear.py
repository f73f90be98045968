"""`nn.Linear` on whichever library is quicker: oneDNN, or torch's default, MKL.

MKL leaves AVX-512 unused on AMD processors, and so runs at half of oneDNN's rate. With AVX2 alone
it is a tenth quicker on many rows, and oneDNN's fused GELU makes a product take half as long again.

Torch reaches oneDNN's products only through the private operators in `torch.ops.mkldnn`. No other
file calls them.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.checks import Samples, usable

AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
AVX512 = AVAILABLE and torch.backends.cpu.get_cpu_capability() == "AVX512"
FEWEST_MULTIPLICATIONS = 1 << 24  # below this, oneDNN's set-up costs more than it saves
MANY_ROWS = 192  # on fewer, MKL's time goes to laying out the weight
USUAL_ROWS = 1024  # a batch of tokens; oneDNN chooses a weight's layout for this many
FEWEST_DENSE_WEIGHTS = 1 << 24  # a smaller convolution's weight is quick to lay out again


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. The last three arguments say that no activation follows."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _weight_gradient(d_outputs: Tensor, inputs: Tensor) -> Tensor:
    """d_outputs.T @ inputs. The first operand has to be copied to be transposed, so the narrower
    matrix takes that place."""
    if d_outputs.shape[1] <= inputs.shape[1]:
        return _product(d_outputs.T.contiguous(), inputs.T)
    return _product(inputs.T.contiguous(), d_outputs.T).T.contiguous()


def _as_matrix(x: Tensor) -> Tensor:
    """oneDNN falls back to a loop that is a hundred times slower for a matrix with gaps."""
    return x.reshape(-1, x.shape[-1]).contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        d_rows = _as_matrix(d_output)
        d_x = _product(d_output, weight.T) if needs_x else None
        d_weight = _weight_gradient(d_rows, _as_matrix(x)) if needs_weight else None
        d_bias = d_rows.sum(0) if needs_bias else None
        return d_x, d_weight, d_bias


@torch.no_grad()
def _linear_trial() -> Iterator[tuple[Tensor, Tensor]]:
    """Each product that `_Linear` asks for, forwards and backwards."""
    sample = Samples()
    x = sample(5, 24)
    weight = sample(16, 24)
    bias = sample(16)
    d_output = sample(5, 16)
    yield _product(x, weight, bias), F.linear(x, weight, bias)
    yield _product(d_output, weight.T), d_output @ weight
    yield _weight_gradient(d_output, x), d_output.T @ x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `F.linear`."""
    suits = AVX512 and x.is_cpu and x.dtype == torch.float32
    large = x.numel() * len(weight) > FEWEST_MULTIPLICATIONS
    if suits and large and usable("oneDNN's linear layer", _linear_trial):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FrozenProduct:
    """`F.linear` for inference, with the weight laid out for oneDNN once, not on every call.
    Ask `usable` before building one."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.bias = bias
        self.for_onednn = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), USUAL_ROWS)
        self.for_mkl = None if AVX512 else weight.detach().contiguous()

    @staticmethod
    def usable(dtype: torch.dtype) -> bool:
        return AVAILABLE and usable(
            f"oneDNN's frozen layers in {dtype}", partial(_frozen_trial, dtype)
        )

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numel() // x.shape[-1]
        if self.for_mkl is not None and rows >= MANY_ROWS:
            return F.linear(x, self.for_mkl, self.bias)
        return _product(x, self.for_onednn, self.bias)

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        """The product, with `residual` added."""
        if self.for_mkl is not None:
            return self(x).add_(residual)
        fused = torch.ops.mkldnn._linear_pointwise.binary
        return fused(x, residual, self.for_onednn, self.bias, "add")

    def gelu(self, x: Tensor) -> Tensor:
        """The GELU of the product. The last argument asks for the exact one, not tanh's."""
        if self.for_mkl is not None:
            return torch.ops.aten.gelu_.default(self(x))
        fused = torch.ops.mkldnn._linear_pointwise.default
        return fused(x, self.for_onednn, self.bias, "gelu", [], "none")


def _frozen_trial(dtype: torch.dtype) -> Sequence[tuple[Tensor, Tensor]]:
    sample = Samples(dtype)
    x = sample(2, 3, 24)
    weight = sample(16, 24) / 4  # keeps the outputs where GELU bends
    bias = sample(16)
    residual = sample(2, 3, 16)
    product = FrozenProduct(weight, bias)
    expected = F.linear(x, weight, bias)
    return [
        (product(x), expected),
        (product.plus(x, residual), expected + residual),
        (product.gelu(x), F.gelu(expected)),
    ]


class FrozenLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.product = FrozenProduct(layer.weight, layer.bias)
        # Some models read these directly.
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)


class FrozenDenseConv(nn.Module):
    """A convolution that is really a dense layer, as VGG's fc6 and fc7 are in timm. Torch would lay
    out its hundreds of megabytes again for every batch."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.product = FrozenProduct(layer.weight.flatten(1), layer.bias)
        self.height, self.width = layer.kernel_size

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        return (
            type(layer) is nn.Conv2d
            and layer.stride == (1, 1)
            and layer.padding == (0, 0)
            and layer.dilation == (1, 1)
            and layer.groups == 1
            and layer.weight.numel() >= FEWEST_DENSE_WEIGHTS
        )

    def forward(self, x: Tensor) -> Tensor:
        # [photos, channels, y, x, height, width]: the window at each place (y, x).
        windows = x.unfold(2, self.height, 1).unfold(3, self.width, 1)
        rows = windows.permute(0, 2, 3, 1, 4, 5).flatten(3).contiguous()  # [photos, y, x, inputs]
        return self.product(rows).permute(0, 3, 1, 2)
