"""VistaNet's three attentions.

B reviews have S sentences in all, and J photo slots each. H heads run side by side, each with
weights of its own, on vectors of D values. The paper has one head.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vistaray.models.kernels.stacked import StackedLinear
from vistaray.models.layers import segment_softmax, segment_sum


class Attended(NamedTuple):
    d: Tensor  # [B, H, D]: each review as one vector
    beta: Tensor  # [S, J, H]: each slot's weights over sentences. Slot 0 is MEAN
    gamma: Tensor  # [B, J, H]: the slots' weights


class Score(nn.Module):
    """U · tanh(W h + b), from [..., H, D] to [..., H]."""

    def __init__(self, heads: int, width: int, size: int) -> None:
        super().__init__()
        self.project = StackedLinear(heads, width, size)
        self.context = StackedLinear(heads, size, 1, bias=False)

    def forward(self, h: Tensor) -> Tensor:
        return self.context(torch.tanh(self.project(h))).squeeze(-1)


class Pool(nn.Module):
    """A weighted sum of each owner's items: by attention, or evenly if `size` is 0."""

    def __init__(self, heads: int, width: int, size: int) -> None:
        super().__init__()
        self.score = Score(heads, width, size) if size else None

    def forward(self, h: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """From `h` [items, H, D] to the sums [count, H, D] and the weights [items, H]."""
        u = self.score(h) if self.score else h.new_zeros(h.shape[:2])
        alpha = segment_softmax(u, owners, count)
        return segment_sum(alpha[..., None] * h, owners, count), alpha


class VisualAspectAttention(nn.Module):
    """Each photo weighs the sentences; then the photos' readings of the review are weighed."""

    def __init__(self, heads: int, photo_width: int, width: int, size: int) -> None:
        super().__init__()
        self.photo = StackedLinear(heads, photo_width, size)
        self.sentence = StackedLinear(heads, width, size)
        self.context = StackedLinear(heads, size, 1, bias=False)
        self.photo_score = Score(heads, width, size)

    def forward(
        self, h: Tensor, owners: Tensor, m: Tensor, slots: Tensor, log_counts: Tensor
    ) -> Attended:
        """`h` [S, H, D] holds the sentences, and `owners` [S] their reviews. `slots` [B, J] picks
        photos from `m`, and `log_counts` [B, J] is the logarithm of how often each slot counts."""
        reviews = len(slots)
        p = torch.tanh(self.photo(m))
        q = torch.tanh(self.sentence(h))
        # v = V · (p ⊙ q + q), which is (V ⊙ (p + 1)) · q: the bracket is worked out once a photo.
        pointers = self.context.weight * (p + 1)
        picked = slots[owners]  # [S, J]
        pointers = pointers.index_select(0, picked.ravel()).unflatten(0, picked.shape)
        v = (pointers * q[:, None]).sum(-1)  # [S, J, H]
        beta = segment_softmax(v, owners, reviews)  # over a review's sentences
        d = segment_sum(beta[..., None] * h[:, None], owners, reviews)  # [B, J, H, D]

        k = self.photo_score(d)
        gamma = torch.softmax(k + log_counts[..., None], 1)  # over its slots
        return Attended((gamma[..., None] * d).sum(1), beta, gamma)
