"""Optimisers and gradient clipping, including for the sparse gradients of word vectors."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vistaray.models.config import Config

RMSPROP_RATE = 0.1  # how far the mean square moves in a step: 1 - TensorFlow's decay of 0.9
RMSPROP_EPSILON = 1e-10  # TensorFlow's, which goes under the root
SGD_MOMENTUM = 0.9
CLIP_EPSILON = 1e-6  # as in torch's `clip_grad_norm_`


class TensorFlowRMSProp(torch.optim.Optimizer):
    """As VistaNet's authors ran it: the mean square starts at 1, and in groups marked `embedding`
    there is no change at all to the rows that a batch did not use."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "embedding": False})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["square"] = torch.ones_like(weight)
                if weight.grad.is_sparse:
                    _sparse_step(weight, weight.grad, state["square"], group["lr"])
                else:
                    _dense_step(
                        weight, weight.grad, state["square"], group["lr"], group["embedding"]
                    )


def _sparse_step(weight: Tensor, sparse_grad: Tensor, square: Tensor, lr: float) -> None:
    sparse_grad = sparse_grad.coalesce()
    rows = sparse_grad.indices()[0]
    grad = sparse_grad.values()
    used = square.index_select(0, rows)
    used.lerp_(grad * grad, RMSPROP_RATE)
    square.index_copy_(0, rows, used)
    inverse_root = used.add_(RMSPROP_EPSILON).rsqrt_()
    weight.index_add_(0, rows, inverse_root.mul_(grad).mul_(-lr))


def _dense_step(weight: Tensor, grad: Tensor, square: Tensor, lr: float, embedding: bool) -> None:
    if embedding:
        used = grad.any(1, keepdim=True).to(grad.dtype)
        square.lerp_(grad * grad, RMSPROP_RATE * used)
    else:
        square.lerp_(grad * grad, RMSPROP_RATE)
    inverse_root = (square + RMSPROP_EPSILON).rsqrt_()
    weight.addcmul_(grad, inverse_root, value=-lr)


class _Kind(NamedTuple):
    """Weights of one kind share an optimiser's group."""

    lr_factor: float
    embedding: bool
    matrix: bool  # biases and scales do not decay


def _kinds(module: nn.Module, lr_factor: float = 1.0) -> Iterator[tuple[_Kind, Tensor]]:
    """In the order of the modules, by which a checkpoint numbers the optimiser's state."""
    lr_factor *= getattr(module, "lr_factor", 1.0)
    for weight in module.parameters(recurse=False):
        if weight.requires_grad:
            yield _Kind(lr_factor, isinstance(module, nn.Embedding), weight.ndim > 1), weight
    for child in module.children():
        yield from _kinds(child, lr_factor)


def make_optimizer(network: nn.Module, config: Config) -> torch.optim.Optimizer:
    """A module with an `lr_factor` attribute learns at that multiple of the learning rate."""
    by_kind: dict[_Kind, list[Tensor]] = {}
    for kind, weight in _kinds(network):
        by_kind.setdefault(kind, []).append(weight)
    groups: list[dict[str, Any]] = [
        {
            "params": weights,
            "lr_factor": kind.lr_factor,
            "embedding": kind.embedding,
            "weight_decay": config.weight_decay if kind.matrix else 0.0,
        }
        for kind, weights in by_kind.items()
    ]
    if not groups:  # a network that is fitted in one step; torch refuses an empty list
        groups = [{"params": []}]
    if config.optimizer == "rmsprop":
        return TensorFlowRMSProp(groups, config.lr)
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, config.lr, momentum=SGD_MOMENTUM, fused=True)
    return torch.optim.AdamW(groups, config.lr, fused=True)


def clip_gradients(weights: Iterable[Tensor], limit: float) -> None:
    """Scale gradients to a joint norm of at most `limit`, without waiting for a GPU."""
    values = []
    for weight in weights:
        if weight.grad is None:
            continue
        if weight.grad.is_sparse:
            weight.grad = weight.grad.coalesce()
            values.append(weight.grad.values())
        else:
            values.append(weight.grad)
    norm = nn.utils.get_total_norm(values, foreach=True)
    scale = (limit / (norm + CLIP_EPSILON)).clamp(max=1)
    torch._foreach_mul_(values, scale)
