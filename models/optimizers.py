"""Optimisers and gradient clipping, including for the sparse gradients of word vectors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from vistaray.models.config import Config


class TensorFlowRMSProp(torch.optim.Optimizer):
    """As VistaNet's authors ran it: decay 0.9, an accumulator that starts at 1, and in groups
    marked `rows`, no change at all to the embedding rows that a batch did not use."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "rows": False})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if (grad := weight.grad) is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["square"] = torch.ones_like(weight)
                square = self.state[weight]["square"]
                if grad.is_sparse:
                    grad = grad.coalesce()
                    rows, grad = grad.indices()[0], grad.values()
                    touched = square.index_select(0, rows).lerp_(grad * grad, 0.1)
                    square.index_copy_(0, rows, touched)
                    change = touched.add_(1e-10).rsqrt_().mul_(grad).mul_(-group["lr"])
                    weight.index_add_(0, rows, change)
                else:
                    pace = 0.1 * grad.any(1, keepdim=True).to(grad.dtype) if group["rows"] else 0.1
                    square.lerp_(grad * grad, pace)
                    weight.addcmul_(grad, (square + 1e-10).rsqrt_(), value=-group["lr"])


def make_optimizer(network: nn.Module, config: Config) -> torch.optim.Optimizer:
    """A module with a `pace` attribute learns at that multiple of the learning rate."""
    groups: dict[tuple[float, bool, bool], list[Tensor]] = {}

    def sort(module: nn.Module, pace: float) -> None:
        pace *= getattr(module, "pace", 1.0)
        for weight in module.parameters(recurse=False):
            if weight.requires_grad:
                kind = pace, isinstance(module, nn.Embedding), weight.ndim > 1
                groups.setdefault(kind, []).append(weight)
        for child in module.children():
            sort(child, pace)

    sort(network, 1.0)
    listed = [
        {
            "params": weights,
            "pace": pace,
            "rows": rows,
            "weight_decay": config.weight_decay * matrix,
        }
        for (pace, rows, matrix), weights in groups.items()
    ] or [{"params": []}]
    if config.optimizer == "rmsprop":
        return TensorFlowRMSProp(listed, config.lr)
    if config.optimizer == "sgd":
        return torch.optim.SGD(listed, config.lr, momentum=0.9, fused=True)
    return torch.optim.AdamW(listed, config.lr, fused=True)


def clip_gradients(weights: Iterable[Tensor], limit: float) -> None:
    """Scale gradients to a joint norm of at most `limit`, without waiting for a GPU."""
    values = []
    for weight in weights:
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = weight.grad.coalesce()
            values.append(weight.grad.values())
        elif weight.grad is not None:
            values.append(weight.grad)
    norm = nn.utils.get_total_norm(values, foreach=True)
    torch._foreach_mul_(values, (limit / (norm + 1e-6)).clamp(max=1))
