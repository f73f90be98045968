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
    """Tensors are [direction, item, ...] in time-major order. Gates are r, z, n, as in torch."""

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, weight: Tensor, bias: Tensor, first: Tensor, sizes: list[int]
    ) -> Tensor:
        # `gates` arrives as the input's share of each gate and is overwritten by the gates.
        gates, size = gates.detach(), first.shape[1]
        hidden = torch.empty_like(gates[..., :size], memory_format=torch.contiguous_format)
        states, recurrent, previous = hidden, [], []
        h, transposed, shift = first[:, None].expand(-1, sizes[0], -1), weight.mT, bias[:, None]
        for step, out in zip(gates.split(sizes, 1), states.split(sizes, 1), strict=True):
            h = h[:, : step.shape[1]]
            from_h = torch.baddbmm(shift, h, transposed)
            rz = torch.add(step[..., : 2 * size], from_h[..., : 2 * size]).sigmoid_()
            n = torch.addcmul(step[..., 2 * size :], rz[..., :size], from_h[..., 2 * size :])
            # tanh(x) = 2 sigmoid(2x) - 1, and torch's sigmoid is several times faster.
            n.add_(n).sigmoid_().mul_(2).sub_(1)
            recurrent.append((rz, n, from_h[..., 2 * size :]))
            previous.append(h)
            h = torch.lerp(n, h, rz[..., size:], out=out)
        ctx.saved = recurrent, previous, weight, sizes
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recurrent, previous, weight, sizes = ctx.saved
        del ctx.saved
        size = grad.shape[2]
        d_gates = grad.new_empty(2, grad.shape[1], 3 * size)
        d_weight, d_bias = torch.zeros_like(weight), grad.new_zeros(2, 3 * size)
        carry = grad.new_zeros(2, sizes[0], size)
        steps = zip(recurrent, previous, grad.split(sizes, 1), d_gates.split(sizes, 1), strict=True)
        for (rz, n, from_h), h, d_out, d_step in reversed(list(steps)):
            running = carry[:, : h.shape[1]]
            d_h = d_out + running
            kept = d_h * rz[..., size:]
            d_n = torch.ops.aten.tanh_backward(d_h - kept, n)
            d_rz = torch.cat([d_n * from_h, (h - n).mul_(d_h)], 2)
            d_rz = torch.ops.aten.sigmoid_backward(d_rz, rz)
            d_step[..., : 2 * size], d_step[..., 2 * size :] = d_rz, d_n
            d_from_h = torch.cat([d_rz, d_n.mul_(rz[..., :size])], 2)
            running.copy_(kept.baddbmm_(d_from_h, weight))
            d_weight.baddbmm_(d_from_h.mT, h)
            d_bias += d_from_h.sum(1)
        return d_gates, d_weight, d_bias, carry.sum(1), None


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
        gates = linear(x, torch.cat(self._both("weight_ih")), torch.cat(self._both("bias_ih")))
        direction = torch.arange(2)[:, None]
        gates = gates.view(2 * len(x), -1).index_select(0, (2 * sources + direction).ravel())
        weight, bias = torch.stack(self._both("weight_hh")), torch.stack(self._both("bias_hh"))
        items = sources.shape[1]
        states = _Scan.apply(gates.view(2, items, -1), weight, bias, self.first, packing.sizes)
        order = (packing.place + direction * items).T.ravel()
        return states.flatten(0, 1).index_select(0, order).view(items, -1)

    def library_pass(self, packed: Tensor, packing: Packing) -> Tensor:
        """Torch's own GRU, which is cuDNN's on a GPU."""
        first = self.first[:, None].expand(-1, packing.sizes[0], -1).contiguous()
        states, _ = self.gru(PackedSequence(packed, torch.tensor(packing.sizes)), first)
        return states.data[packing.place[0]].to(self.first.dtype)
