"""The backward pass on the pretend card. Torch's engine would ask the absent driver for streams,
so its nodes are called from here, in the order that it would call them."""

import torch
from torch.utils.checkpoint import GraphExecGroup

from tests.pretend_cuda.tensors import CardTensor


@torch.no_grad()
def backward(loss):
    arrived = {loss.grad_fn: {loss.output_nr: torch.ones_like(loss)}}  # by node, then by slot
    with GraphExecGroup():  # one pass, so that a checkpointed part is recomputed once
        for node in _in_order(loss.grad_fn):
            if slots := arrived.pop(node, None):
                _pass_back(node, slots, arrived)
                _release_saved_tensors(node)


def _in_order(last):
    """The latest operation first, and the weights' own nodes after all the operations."""
    nodes = set()
    waiting = [last]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return sorted(nodes, key=lambda node: (hasattr(node, "variable"), -node._sequence_nr()))


def _pass_back(node, slots, arrived):
    given = [slots.get(slot) for slot in range(len(node._input_metadata))]
    weight = getattr(node, "variable", None)
    is_first = weight is not None and weight.grad is None
    if is_first and weight.is_contiguous() and given[0].is_contiguous():
        weight.grad = given[0]  # the engine too takes it over, and does not copy it
        return
    for gradient, (earlier, slot) in _call(node, given):
        if gradient is None or earlier is None:
            continue
        wanted = earlier._input_metadata[slot]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        sums = arrived.setdefault(earlier, {})
        sums[slot] = sums[slot] + gradient if slot in sums else gradient


def _call(node, given):
    """Each gradient that the node computes, with the edge that it goes along."""
    written_in_python = hasattr(node, "needs_input_grad")
    gradients = node.apply(*given) if written_in_python else node(*given)
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    edges = node.next_functions
    if written_in_python:  # it answers for every argument, but only tensors have edges
        pairs = zip(gradients, node.needs_input_grad, strict=False)
        gradients = [gradient for gradient, needed in pairs if needed]
        edges = [edge for edge in edges if edge[0] is not None]
    return zip(gradients, edges, strict=False)


def _release_saved_tensors(node):
    """The engine frees what a node saved once it has run. Without that the card's peak memory
    would be wrong. No call frees them, but a hook can pack each away into nothing."""
    for name in dir(node):
        if not name.startswith("_raw_saved_"):
            continue
        saved = getattr(node, name)
        for one in saved if isinstance(saved, tuple) else [saved]:
            if one is not None and one.unpack_hook is None and isinstance(one.data, CardTensor):
                one.register_hooks(lambda tensor: None, lambda nothing: nothing)
