"""VistaNet's three attentions. B reviews have S sentences in all, and J photo slots each."""

import torch
from torch import Tensor, nn

from vistaray.models.kernels.linear import Linear, linear
from vistaray.models.layers import segment_softmax, segment_sum


class Score(nn.Module):
    """U · tanh(W h + b)."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.project, self.context = Linear(width, size), nn.Linear(size, 1, bias=False)

    def forward(self, h: Tensor) -> Tensor:
        # tanh(x) = 2 sigmoid(2x) - 1, and torch's sigmoid is several times faster on a CPU.
        u, layer = self.context.weight[0], self.project
        return linear(h, 2 * layer.weight, 2 * layer.bias).sigmoid_() @ (2 * u) - u.sum()


class Pool(nn.Module):
    """A weighted sum of each owner's items: by attention, or evenly if `size` is 0."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.score = Score(width, size) if size else None

    def forward(self, h: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
        u = self.score(h) if self.score else h.new_zeros(len(h))
        alpha = segment_softmax(u, owners, count)  # [items]
        return segment_sum(alpha[:, None] * h, owners, count), alpha


class VisualAspectAttention(nn.Module):
    """Each photo weighs the sentences; then the photos' readings of the review are weighed."""

    def __init__(self, photo_width: int, width: int, size: int) -> None:
        super().__init__()
        self.photo, self.sentence = Linear(photo_width, size), Linear(width, size)
        self.context = nn.Linear(size, 1, bias=False)
        self.photo_score = Score(width, size)

    def forward(
        self, h: Tensor, owners: Tensor, m: Tensor, slots: Tensor, prior: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`slots` [B, J] picks rows of `m`. `prior` [B, J] is the log of how often a slot
        counts."""
        p = torch.tanh(self.photo(m))
        q = torch.tanh(self.sentence(h))  # [S, A]
        # V · (p ⊙ q + q) = ((p + 1) ⊙ V) · q
        pointers = ((p + 1) * self.context.weight).index_select(0, slots[owners].ravel())
        v = (pointers.view(len(h), slots.shape[1], -1) * q[:, None]).sum(2)  # [S, J]
        beta = segment_softmax(v, owners, len(slots))  # over a review's sentences
        d = segment_sum(beta[:, :, None] * h[:, None], owners, len(slots))  # [B, J, H]
        gamma = torch.softmax(self.photo_score(d) + prior, 1)  # [B, J]
        return (gamma[:, :, None] * d).sum(1), beta, gamma
