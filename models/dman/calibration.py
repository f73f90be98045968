"""Mixing views of the logits into one. A *mix* is a weight for each view, and then a shift."""

import torch
from torch import Tensor
from torch.nn import functional as F

# What it costs to leave the given mix, so that a few rows cannot move it far. The weights decide
# how photos are ranked and the shift does not, so they are held more firmly.
WEIGHT_PENALTY = 10
MOST_ITERATIONS = 10  # for at most four numbers


def starting_mix(view_weights: tuple[float, ...]) -> Tensor:
    return torch.tensor([*view_weights, 0.0])


def mixed(views: Tensor, mix: Tensor) -> Tensor:
    """From [B, views, n] to [B, n]."""
    mix = mix.to(views.device)
    weights = mix[:-1, None]
    shift = mix[-1]
    return (views * weights).sum(1) + shift


def calibrated(views: Tensor, truth: Tensor, mix: Tensor) -> Tensor:
    """The mix that makes `truth` likeliest, held near the given one when rows are few."""
    views = views.double()
    truth = truth.double()
    mix = mix.cpu().double()
    # The logarithm of a factor for each weight, so that none turns negative; then an added shift.
    change = torch.zeros_like(mix, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=MOST_ITERATIONS, line_search_fn="strong_wolfe")

    def changed_mix() -> Tensor:
        weights = mix[:-1] * change[:-1].exp()
        shift = mix[-1:] + change[-1:]
        return torch.cat([weights, shift])

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = mixed(views, changed_mix())
        errors = F.binary_cross_entropy_with_logits(logits, truth, reduction="sum")
        total = errors + WEIGHT_PENALTY * (change[:-1] ** 2).sum() + change[-1] ** 2
        total = total / (1 + truth.sum())  # about 1 on any table, as the optimiser expects
        total.backward()
        return total

    optimizer.step(loss)
    return changed_mix().detach()
