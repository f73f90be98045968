"""`nn.Linear` on whichever is quicker: oneDNN, or torch's default, MKL.

MKL leaves AVX-512 unused on AMD processors, and so runs at half of oneDNN's rate. With AVX2 alone
it is a tenth quicker on many rows, and oneDNN's fused GELU makes a product take half as long again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below this many multiplications, oneDNN's set-up costs more than it saves.
WORTHWHILE = 1 << 24
AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
AVX512 = AVAILABLE and torch.backends.cpu.get_cpu_capability() == "AVX512"
MANY_ROWS = 192  # on fewer, MKL's time goes to laying out the weight


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        # oneDNN falls back to a loop that is a hundred times slower for a matrix with gaps.
        rows, inputs = (t.reshape(-1, t.shape[-1]).contiguous() for t in (grad, x))
        # The first operand is copied when transposed, so the narrower one takes that place.
        narrow, wide = sorted((rows, inputs), key=lambda matrix: matrix.shape[1])
        outer = _product(narrow.T.contiguous(), wide.T) if for_weight else None
        return (
            _product(grad, weight.T) if for_x else None,
            outer if outer is None or narrow is rows else outer.T.contiguous(),
            rows.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `F.linear`."""
    if AVX512 and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) > WORTHWHILE:
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FrozenProduct:
    """`F.linear` for inference, with the weight laid out for oneDNN once, not on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1024)
        self.plain, self.bias = None if AVX512 else weight.detach().contiguous(), bias

    def __call__(self, x: Tensor) -> Tensor:
        if self.plain is not None and x.numel() >= MANY_ROWS * x.shape[-1]:
            return F.linear(x, self.plain, self.bias)
        return _product(x, self.packed, self.bias)

    def plus(self, x: Tensor, residual: Tensor) -> Tensor:
        if self.plain is not None:
            return self(x).add_(residual)
        return torch.ops.mkldnn._linear_pointwise.binary(x, residual, self.packed, self.bias, "add")

    def gelu(self, x: Tensor) -> Tensor:
        if self.plain is not None:
            return torch.ops.aten.gelu_.default(self(x))
        fused = torch.ops.mkldnn._linear_pointwise.default
        return fused(x, self.packed, self.bias, "gelu", [], "none")


class FrozenLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.product = FrozenProduct(layer.weight, layer.bias)
        self.weight, self.bias = layer.weight, layer.bias  # some models read these directly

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
        plain = (layer.stride, layer.padding, layer.dilation) == ((1, 1), (0, 0), (1, 1))
        large = layer.weight.numel() >= 1 << 24
        return type(layer) is nn.Conv2d and plain and layer.groups == 1 and large

    def forward(self, x: Tensor) -> Tensor:
        windows = x.unfold(2, self.height, 1).unfold(3, self.width, 1).permute(0, 2, 3, 1, 4, 5)
        return self.product(windows.flatten(3).contiguous()).permute(0, 3, 1, 2)
