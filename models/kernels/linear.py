"""`nn.Linear` on oneDNN. Torch's default, MKL, runs float32 at half that rate on AMD processors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below this many multiplications, oneDNN's set-up costs more than it saves.
WORTHWHILE = 1 << 24
AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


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
    if AVAILABLE and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) > WORTHWHILE:
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def packed(weight: Tensor) -> Tensor:
    """Laid out for the kernel once, not on every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1024)


def frozen_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`F.linear` for inference."""
    weight = packed(weight)
    return lambda x: _product(x, weight, bias)


class FrozenLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.product = frozen_product(layer.weight, layer.bias)
        self.weight, self.bias = layer.weight, layer.bias  # some models read these directly

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)


class FrozenDenseConv(nn.Module):
    """A convolution that is really a dense layer, as VGG's fc6 and fc7 are in timm. Torch would lay
    out its hundreds of megabytes again for every batch."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.product = frozen_product(layer.weight.flatten(1), layer.bias)
        self.height, self.width = layer.kernel_size

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        plain = (layer.stride, layer.padding, layer.dilation) == ((1, 1), (0, 0), (1, 1))
        large = layer.weight.numel() >= 1 << 24
        return type(layer) is nn.Conv2d and plain and layer.groups == 1 and large

    def forward(self, x: Tensor) -> Tensor:
        windows = x.unfold(2, self.height, 1).unfold(3, self.width, 1).permute(0, 2, 3, 1, 4, 5)
        return self.product(windows.flatten(3).contiguous()).permute(0, 3, 1, 2)
