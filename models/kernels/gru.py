"""A bidirectional `nn.GRU` over packed sequences, with a faster path for the CPU.

Torch's CPU GRU records about twenty autograd nodes per step and direction. This scan runs both
directions at once and has its own backward pass, which does all it can outside the time loop.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from vistaray.models.devices import send
from vistaray.models.kernels.linear import linear
from vistaray.models.ragged import Ragged


@dataclass(frozen=True)
class Packing:
    """Where each item of some sequences, laid end to end, sits in time-major order."""

    sizes: list[int]  # sequences still running at each step
    place: Tensor  # [2, items]: position when read forwards, and backwards
    item: Tensor  # [2, items]: the inverse

    @classmethod
    def of(cls, sequences: Ragged, device: torch.device) -> "Packing":
        lengths, owners, steps = sequences.lengths, sequences.owners, sequences.places
        rank = np.empty(len(lengths), np.int64)
        rank[np.argsort(-lengths, kind="stable")] = np.arange(len(lengths))
        sizes = np.bincount(steps)
        starts = np.cumsum(sizes) - sizes
        place = starts[np.stack([steps, lengths[owners] - 1 - steps])] + rank[owners]
        item = np.empty_like(place)
        np.put_along_axis(item, place, np.arange(len(steps))[None], axis=1)
        return cls(sizes.tolist(), send(place, device), send(item, device))


class _Scan(torch.autograd.Function):
    """Tensors are [direction, item, ...] in time-major order. The state is g = (h + 1) / 2, since
    tanh(x) = 2 sigmoid(2x) - 1 and torch's sigmoid is several times faster. `gates` holds all of
    r, z and the recurrent term of n that does not depend on g, and `new` the input's share of n.
    Both are overwritten."""

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, new: Tensor, weight: Tensor, first: Tensor, sizes: list[int]
    ) -> Tensor:
        gates, new, size = gates.detach(), new.detach(), first.shape[1]
        states, transposed = torch.empty_like(new), weight.mT.contiguous()
        g = first[:, None].repeat(1, sizes[0], 1)
        parts = gates, gates[..., : 2 * size], *gates.split(size, 2), new, states
        previous = []
        for step, rz, r, z, from_g, n, out in zip(*(p.split(sizes, 1) for p in parts), strict=True):
            previous.append(g := g[:, : out.shape[1]])
            step.baddbmm_(g, transposed)
            rz.sigmoid_()
            g = torch.lerp(n.addcmul_(r, from_g).sigmoid_(), g, z, out=out)
        ctx.saved = gates, new, previous, weight, sizes
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, n, previous, weight, sizes = ctx.saved
        del ctx.saved
        previous, size = torch.cat(previous, 1), n.shape[2]
        slope = torch.ops.aten.sigmoid_backward.grad_input
        # Each gate's gradient is the state's times a factor, which replaces the gate beforehand.
        r, z, from_g = gates.split(size, 2)
        kept, change, d_new = z.contiguous(), previous - n, n
        slope(1 - kept, n, grad_input=d_new)
        slope(change, kept, grad_input=z)
        torch.mul(d_new, from_g, out=change)
        torch.mul(d_new, r, out=from_g)
        slope(change, r, grad_input=r)
        d_states, carry = grad, grad[:, :0]  # `_Unpack` made it, so it is ours to overwrite
        parts = gates, gates.unflatten(2, (3, size)), kept, d_states, d_states[:, :, None]
        for step, factors, keep, d_g, across in zip(
            *(part.split(sizes, 1)[::-1] for part in parts), strict=True
        ):
            d_g[:, : carry.shape[1]].add_(carry)
            factors.mul_(across)
            carry = (keep * d_g).baddbmm_(step, weight)
        return gates, d_new.mul_(d_states), gates.mT @ previous, carry.sum(1), None


class _Unpack(torch.autograd.Function):
    """h = 2g - 1 in another order, whose inverse spares the backward pass a scatter."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return states.index_select(0, order).mul_(2).sub_(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, ctx.inverse).mul_(2), None, None


class BiGRU(nn.Module):
    """With a learned first state that starts at 1, as VistaNet's authors have it."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, size, bidirectional=True)
        self.first = nn.Parameter(torch.ones(2, size))

    def _both(self, name: str) -> list[Tensor]:
        return [getattr(self.gru, f"{name}_l0"), getattr(self.gru, f"{name}_l0_reverse")]

    def forward(self, x: Tensor, packing: Packing, rows: Tensor | None = None) -> Tensor:
        """[items, 2 x size]. Item `i` is `x[rows[i]]`, so a repeated word is projected once."""
        sources = packing.item if rows is None else rows[packing.item]
        if not x.is_cpu:
            return self.library_pass(x[sources[0]], packing)
        items, size = sources.shape[1], self.first.shape[1]
        w, b, u, c = (
            torch.stack(self._both(name)).unflatten(1, (3, size))
            for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
        )
        # Rewrite the weights for the scan: h = 2g - 1, and n's argument is doubled.
        double = x.new_tensor([1, 1, 2])[:, None]
        c = (c - u.sum(3)) * double
        rz = linear(x, w[:, :2].flatten(0, 2), (b + c)[:, :2].ravel()).view(len(x), 2, -1)
        gates = torch.cat([rz, c[:, 2].expand(len(x), -1, -1)], 2)
        new = linear(x, 2 * w[:, 2].flatten(0, 1), 2 * b[:, 2].ravel())
        direction = torch.arange(2)[:, None]
        picked = (2 * sources + direction).ravel()
        gates, new = (
            part.view(2 * len(x), -1).index_select(0, picked).view(2, items, -1)
            for part in (gates, new)
        )
        weight = (u * 2 * double[..., None]).flatten(1, 2)
        states = _Scan.apply(gates, new, weight, (self.first + 1) / 2, packing.sizes)
        order = (packing.place + direction * items).T.ravel()
        inverse = (2 * packing.item + direction).ravel()
        return _Unpack.apply(states.flatten(0, 1), order, inverse).view(items, -1)

    def library_pass(self, packed: Tensor, packing: Packing) -> Tensor:
        """Torch's own GRU, which is cuDNN's on a GPU."""
        first = self.first[:, None].expand(-1, packing.sizes[0], -1).contiguous()
        states, _ = self.gru(PackedSequence(packed, torch.tensor(packing.sizes)), first)
        return states.data[packing.place[0]].to(self.first.dtype)
