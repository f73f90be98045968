"""`nn.Linear` on oneDNN. Torch's default, MKL, runs float32 at half that rate on AMD processors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below this many multiplications, oneDNN's set-up costs more than it saves.
WORTHWHILE = 1 << 24
AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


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


class FrozenLinear(nn.Module):
    """For inference: the weight is laid out for the kernel once, not on every call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 1024)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return _product(x, self.packed, self.bias)


def freeze_linears(module: nn.Module) -> None:
    """Swap the plain linear layers of a model on the CPU, in place."""
    for name, child in module.named_children():
        if AVAILABLE and type(child) is nn.Linear:
            setattr(module, name, FrozenLinear(child))
        else:
            freeze_linears(child)
