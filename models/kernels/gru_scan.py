"""The time loop of a bidirectional GRU on a CPU, with a backward pass of its own.

Torch's CPU GRU records about twenty autograd nodes for each step and direction. This scan runs
both directions at once, in four operations a step, and does all that it can outside the loop.

Torch's GRU, with input x and state h, is

    reset     = sigmoid(W_r x + b_r + U_r h + c_r)
    update    = sigmoid(W_z x + b_z + U_z h + c_z)
    candidate = tanh(W_n x + b_n + reset * (U_n h + c_n))
    next h    = (1 - update) * candidate + update * h

Torch's sigmoid is several times faster than its tanh, and tanh(a) = 2 sigmoid(2a) - 1. So the scan
keeps its state between 0 and 1, as g = (h + 1) / 2, and its candidate is a sigmoid too:

    reset, update, recurrent = (terms from x) + weight @ g, with a sigmoid on the first two
    candidate                = sigmoid((a term from x) + reset * recurrent)
    next g                   = (1 - update) * candidate + update * g

`scan` rewrites torch's weights into that form, and turns g back into h at the end.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vistaray.models.devices import send
from vistaray.models.kernels.linear import linear
from vistaray.models.ragged import Ragged

DIRECTIONS = 2
CANDIDATE = 2  # torch stacks its weights as reset, update, candidate


@dataclass(frozen=True)
class Packing:
    """The items of some sequences in two orders. In *the sequences' order* they are laid end to
    end. In *the order of steps*, which is that of torch's `PackedSequence`, every sequence's first
    item comes before any second one, and longer sequences come first within a step."""

    sizes: list[int]  # the sequences still running at each step
    place: Tensor  # [direction, items]: each item's place in the order of steps
    item: Tensor  # [direction, items]: the item at each place

    @classmethod
    def of(cls, sequences: Ragged, device: torch.device) -> "Packing":
        lengths = sequences.lengths
        owners = sequences.owners
        forward_steps = sequences.places
        backward_steps = lengths[owners] - 1 - forward_steps

        longest_first = np.argsort(-lengths, kind="stable")
        rank = np.empty(len(lengths), np.int64)
        rank[longest_first] = np.arange(len(lengths))

        sizes = np.bincount(forward_steps)
        step_starts = np.cumsum(sizes) - sizes
        place = step_starts[np.stack([forward_steps, backward_steps])] + rank[owners]
        item = np.empty_like(place)
        np.put_along_axis(item, place, np.arange(len(owners))[None], axis=1)
        return cls(sizes.tolist(), send(place, device), send(item, device))


class Weights(NamedTuple):
    """Torch's, each as [direction, gate, size, ...]."""

    input_weight: Tensor  # W
    input_bias: Tensor  # b
    state_weight: Tensor  # U
    state_bias: Tensor  # c


class _Steps(torch.autograd.Function):
    """Tensors are [direction, item, ...]. They are in the order of steps, so the sequences that
    have ended drop off the end of each step's rows."""

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, candidates: Tensor, weight: Tensor, first: Tensor, sizes: list[int]
    ) -> Tensor:
        """`gates` arrives with the terms from x of reset, update and recurrent, side by side, and
        `candidates` with the candidate's. The loop finishes both in place, for the backward pass.
        `sizes` counts the items of each step."""
        gates = gates.detach()
        candidates = candidates.detach()
        size = first.shape[1]
        resets, updates, recurrents = gates.split(size, 2)
        sigmoid_gates = gates[..., : 2 * size]
        states = torch.empty_like(candidates)
        transposed = weight.mT.contiguous()

        # Splitting each tensor once is much quicker than slicing it at every step.
        tensors = (gates, sigmoid_gates, resets, updates, recurrents, candidates, states)
        steps = zip(sizes, *(tensor.split(sizes, 1) for tensor in tensors), strict=True)
        state = first[:, None].repeat(1, sizes[0], 1)
        states_before = []
        for running, all_three, both, reset, update, recurrent, candidate, next_state in steps:
            state = state[:, :running]
            states_before.append(state)
            all_three.baddbmm_(state, transposed)
            both.sigmoid_()
            candidate.addcmul_(reset, recurrent).sigmoid_()
            state = torch.lerp(candidate, state, update, out=next_state)

        ctx.saved = gates, candidates, states_before, weight, sizes
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        """`d_x` is the loss's gradient with respect to x. Within a step, every gradient is the new
        state's times a factor that the forward pass has settled. So the factors are found for all
        steps at once, and the loop only carries the state's gradient back through time.

        It overwrites `d_states`, which is safe because `_InSequenceOrder` has just made it."""
        gates, candidates, states_before, weight, sizes = ctx.saved
        del ctx.saved  # they are overwritten below, so a second backward pass must fail
        before = torch.cat(states_before, 1)
        size = candidates.shape[2]
        updates = gates[..., size : 2 * size].contiguous()  # a copy, to outlive the next line
        _replace_with_factors(gates, candidates, updates, before)

        by_gate = gates.unflatten(2, (3, size))
        d_states_by_gate = d_states[:, :, None]  # a view that broadcasts over the three gates
        tensors = (d_states, d_states_by_gate, by_gate, gates, updates)
        last_step_first = zip(*(tensor.split(sizes, 1)[::-1] for tensor in tensors), strict=True)
        d_before = d_states[:, :0]  # nothing follows the last step
        for d_state, d_state_by_gate, factors, d_gates, update in last_step_first:
            continued = d_before.shape[1]  # the sequences that ran on to the following step
            d_state[:, :continued].add_(d_before)
            factors.mul_(d_state_by_gate)  # the same memory as `d_gates`, which this completes
            # The old state reaches the new one directly, and through the three gates.
            d_before = (update * d_state).baddbmm_(d_gates, weight)

        d_gates = gates
        d_candidates = candidates.mul_(d_states)
        d_weight = d_gates.mT @ before
        d_first = d_before.sum(1)
        return d_gates, d_candidates, d_weight, d_first, None


def _through_sigmoid(gradient: Tensor, output: Tensor) -> None:
    """Replace a sigmoid's output y with gradient * y * (1 - y), in one pass over the memory."""
    torch.ops.aten.sigmoid_backward.grad_input(gradient, output, grad_input=output)


def _replace_with_factors(
    gates: Tensor, candidates: Tensor, updates: Tensor, before: Tensor
) -> None:
    """Replace each value with the slope of the new state with respect to that value's argument:

        candidate's = (1 - update) * candidate * (1 - candidate)
        update's    = (old state - candidate) * update * (1 - update)
        recurrent's = candidate's * reset
        reset's     = candidate's * recurrent * reset * (1 - reset)

    New tensors of this size would cost as much as the arithmetic. So the order below matters: it
    reads each value before it is replaced."""
    reset, update, recurrent = gates.split(candidates.shape[2], 2)
    change = before - candidates
    _through_sigmoid(change, update)
    _through_sigmoid(1 - updates, candidates)
    candidate_factor = candidates
    after_reset = torch.mul(candidate_factor, recurrent, out=change)  # `change` is done with
    torch.mul(candidate_factor, reset, out=recurrent)
    _through_sigmoid(after_reset, reset)


class _InSequenceOrder(torch.autograd.Function):
    """h = 2g - 1, with the rows in another order. Given that order's inverse, the backward pass can
    gather rows too, where autograd would scatter them, which is slower."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return states.index_select(0, order).mul_(2).sub_(1)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return d_output.index_select(0, ctx.inverse).mul_(2), None, None


def _terms_from_input(x: Tensor, weights: Weights, bias: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `x` and each direction, what the gates and the candidate get from it. `bias`
    is the state's, as rewritten for g."""
    gate_weight = weights.input_weight[:, :CANDIDATE].flatten(0, 2)
    gate_bias = (weights.input_bias + bias)[:, :CANDIDATE].ravel()
    reset_and_update = linear(x, gate_weight, gate_bias).view(len(x), DIRECTIONS, -1)
    recurrent = bias[:, CANDIDATE].expand(len(x), -1, -1)  # it has no term from x
    gates = torch.cat([reset_and_update, recurrent], 2)

    candidate_weight = 2 * weights.input_weight[:, CANDIDATE].flatten(0, 1)
    candidate_bias = 2 * weights.input_bias[:, CANDIDATE].ravel()
    candidates = linear(x, candidate_weight, candidate_bias)
    return gates, candidates


def _gather(terms: Tensor, sources: Tensor) -> Tensor:
    """From [row of x, direction, ...] to [direction, item, ...]."""
    direction = torch.arange(DIRECTIONS)[:, None]
    rows = terms.view(DIRECTIONS * len(terms), -1)
    picked = rows.index_select(0, (DIRECTIONS * sources + direction).ravel())
    return picked.view(*sources.shape, -1)


def scan(x: Tensor, sources: Tensor, packing: Packing, weights: Weights, first: Tensor) -> Tensor:
    """[items, 2 x size], in the sequences' order. `sources` [direction, item] is the row of `x`
    that each direction reads, in the order of steps. `first` is each direction's first h."""
    # With h = 2g - 1, U h + c becomes 2U g + (c - the sums of U's rows). The candidate's argument
    # is doubled besides, for its tanh to become a sigmoid.
    doubling = x.new_tensor([1, 1, 2])[:, None]
    bias = (weights.state_bias - weights.state_weight.sum(3)) * doubling
    gates, candidates = _terms_from_input(x, weights, bias)
    gates = _gather(gates, sources)
    candidates = _gather(candidates, sources)
    weight = (weights.state_weight * 2 * doubling[..., None]).flatten(1, 2)

    states = _Steps.apply(gates, candidates, weight, (first + 1) / 2, packing.sizes)

    # From rows [direction, place in the order of steps] to rows [item, direction].
    items = sources.shape[1]
    direction = torch.arange(DIRECTIONS)[:, None]
    order = (direction * items + packing.place).T.ravel()
    inverse = (packing.item * DIRECTIONS + direction).ravel()
    return _InSequenceOrder.apply(states.flatten(0, 1), order, inverse).view(items, -1)
