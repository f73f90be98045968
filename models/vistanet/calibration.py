"""How much each head counts in a prediction, as fitted on validation rows."""

import torch
from torch import Tensor

# The heads' mean logits are multiplied by a sharpness, which is 1 / temperature. Those that are
# tried run from 0.22 to 4.5, in steps of 8%.
LOG_SHARPNESSES = torch.linspace(-1.5, 1.5, 41)
GRAM_SHARES = torch.linspace(0, 1, 11)

# A few rows would favour an extreme by chance. So a candidate pays a penalty, in the units of the
# summed loss, for its distance from a sharpness of 1 and from the share of one head among five.
# These are normal priors with standard deviations of 0.5 and 0.35.
SHARPNESS_PENALTY = 2
SHARE_PENALTY = 4
USUAL_GRAM_SHARE = 0.2

LOGITS_AT_ONCE = 1 << 14  # each is held once for every sharpness


def fit_head_weights(logits: Tensor, truth: Tensor, gram_head: bool) -> Tensor:
    """The weights for `logits` [rows, heads, classes] that make `truth` likeliest.

    All heads count alike, unless the last is a `gram_head`: how much n-grams are worth depends on
    how well the encoder knows the table's language.
    """
    heads = logits.shape[1]
    candidates = []
    for last_share in GRAM_SHARES if gram_head else torch.tensor([1 / heads]):
        shares = _shares(heads, last_share)
        losses = _loss_by_sharpness(logits.mT @ shares, truth)
        losses += SHARPNESS_PENALTY * LOG_SHARPNESSES**2
        losses += SHARE_PENALTY * (last_share - USUAL_GRAM_SHARE) ** 2
        sharpness = LOG_SHARPNESSES[losses.argmin()].exp()
        candidates.append((float(losses.min()), shares * sharpness))
    _, weights = min(candidates, key=lambda candidate: candidate[0])
    return weights


def _shares(heads: int, last: Tensor) -> Tensor:
    """The last head's share, and the rest divided evenly among the others."""
    other = (1 - last) / max(heads - 1, 1)
    return torch.stack([other] * (heads - 1) + [last])


def _loss_by_sharpness(logits: Tensor, truth: Tensor) -> Tensor:
    """The cross-entropy of `logits` [rows, classes], summed over all rows, at each sharpness."""
    sharpnesses = LOG_SHARPNESSES.exp()[:, None, None]
    above_truth = logits - logits.gather(1, truth[:, None])
    losses = torch.zeros(len(sharpnesses), dtype=torch.float64)
    for part in above_truth.split(max(1, LOGITS_AT_ONCE // logits.shape[1])):
        by_row = torch.logsumexp(sharpnesses * part.T.contiguous(), 1)
        losses += by_row.sum(1, dtype=torch.float64)
    return losses
