"""Whether classes that are numbers form a scale, as stars do and numbered topics do not.

With `ordinal=auto` each head has two outputs: a logit for each class, and one score along the
numbers. The score must pass two tests. A linear model tries it before training; if it fails, the
network trains as it would on named classes. Otherwise both outputs train, and after each epoch the
validation rows give the score its share of a prediction, which may be none.

Both tests compare information: the loss that a prediction saves over guessing by frequency.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vistaray.models.task import Finding
from vistaray.models.vistanet import linear_trial
from vistaray.models.vistanet.data import Reviews

# On a scale, one score gives at least this part of the information that all the logits give. In the
# linear trial Yelp's stars reach 1.3, three numbered topics 0.8, and ten of them 0.3.
LEAST_INFORMATION_KEPT = 0.9

# Validation may have few rows, so to overrule the trial it needs proof: a one-sided test at 5%
# and, as a few rows say little about their own spread, odds of e² (7 to 1) over all of them.
STANDARD_ERRORS = 1.645
LEAST_LOG_ODDS = 2.0

# The score's share of a prediction on a scale. It needs fewer rows to learn from than the logits
# do, so a head start, in the units of the summed loss, favours it where validation has few.
SCORE_SHARES = (0.25, 0.5, 1.0)
SCORE_HEAD_START = 1.0


def may_be_scale(reviews: Reviews, rows: np.ndarray, labels: np.ndarray, classes: int) -> bool:
    """The linear trial, on a random sample of `rows`. `labels` are those of all the reviews."""
    rows = rows[labels[rows] < classes]
    rows = np.random.default_rng(0).permutation(rows)[: linear_trial.MOST_ROWS]
    truth = labels[rows]
    loss_of_guessing = -np.log(np.bincount(truth)[truth] / len(truth)).mean()
    by_class, by_score = linear_trial.held_out_losses(reviews, rows, truth, classes)
    from_logits = loss_of_guessing - float(by_class.mean())
    from_score = loss_of_guessing - float(by_score.mean())
    return bool(from_score > LEAST_INFORMATION_KEPT * from_logits)


def fit_output_weights(
    logits: Tensor, truth: Tensor, frequencies: Tensor, fit: Callable[[Tensor], Tensor]
) -> Tensor:
    """The weights for `logits` [rows, 2 x heads, classes], which hold each head's logits by class
    and then each head's from its score.

    `frequencies` are the classes' in training. `fit` weighs the heads of one output.
    """
    by_class, by_score = logits.chunk(2, 1)
    loss_of_guessing = -frequencies.log()[truth]
    weights = {}
    information = {}  # for each row
    for share in (0.0, *SCORE_SHARES):
        head_weights = fit(torch.lerp(by_class, by_score, share))
        weights[share] = torch.cat([(1 - share) * head_weights, share * head_weights])
        losses = F.cross_entropy(logits.mT @ weights[share], truth, reduction="none")
        information[share] = loss_of_guessing - losses
    if _clearly_more(LEAST_INFORMATION_KEPT * information[0.0], information[1.0]):
        return weights[0.0]
    totals = {
        share: float(information[share].sum()) + SCORE_HEAD_START * share for share in SCORE_SHARES
    }
    return weights[max(totals, key=lambda share: totals[share])]


def _clearly_more(information: Tensor, other: Tensor) -> bool:
    surplus = information - other
    standard_error_of_sum = float(surplus.std(correction=0)) * len(surplus) ** 0.5
    return float(surplus.sum()) > max(STANDARD_ERRORS * standard_error_of_sum, LEAST_LOG_ODDS)


def scale_finding(weights: Tensor, classes: list[str]) -> Finding:
    """What was decided, as read from the weights of a network's two outputs."""
    _, of_score = weights.chunk(2)
    share = float(of_score.sum() / weights.sum())
    labels = f"the labels {classes[0]} to {classes[-1]}"
    if share:
        summary = f"Validation found that {labels} work as a scale, so their order is used."
    else:
        summary = f"Validation found no scale in {labels}, so they are separate classes."
    return Finding(summary, {"is_scale": share > 0, "share": round(share, 2)})
