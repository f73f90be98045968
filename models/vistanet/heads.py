"""From sentence vectors and photo features to class logits. Sizes are named as in `attention`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.stacked import StackedLinear
from vistaray.models.layers import segment_sum
from vistaray.models.vistanet.attention import Attended, Pool, VisualAspectAttention
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Batch, Shape

SCALE_END = 2.0  # classes on a scale lie evenly between -2 and 2, as a standard score would
THRESHOLD_GAIN = 10  # thresholds start at zero, and have only a few hundred steps to move in


class Verdict(NamedTuple):
    logits: Tensor  # [B, H, classes], or [B, 2H, classes] if each head has both outputs
    beta: Tensor  # [S, J, H]: each slot's weights over sentences. Slot 0 is the text's own view
    gamma: Tensor  # [B, J, H]


class Heads(nn.Module):
    """A head is one copy of the attention and the classifier. H of them run side by side."""

    def __init__(self, config: VistaNetConfig, shape: Shape, width: int) -> None:
        super().__init__()
        self.config = config
        self.count = config.all_heads
        self.classes = len(shape.classes)
        self.photo_path = config.photo_path if shape.photo_width else "none"

        self.photo_dropout = Dropout(config.dropout if config.photo_dropout else 0)
        self.attention: VisualAspectAttention | Pool
        size = 0 if config.attention == "none" else config.attention_size
        if config.attention == "visual" and shape.photo_width:
            self.attention = VisualAspectAttention(self.count, shape.photo_width, width, size)
        else:
            self.attention = Pool(self.count, width, size)

        features = width
        if self.photo_path == "gate":
            self.evidence = StackedLinear(self.count, shape.photo_width, width)
            self.gate = StackedLinear(self.count, width, 1)
            features += width
        elif self.photo_path != "none":
            features += shape.photo_width
        self.dropout = Dropout(config.dropout)

        # A logit for each class, or one score along a scale, or both for validation to compare.
        ordinal = config.ordinal if shape.ordered else False
        self.has_both_outputs = ordinal == "auto"
        self.output: StackedLinear | None = None
        self.score: StackedLinear | None = None
        if ordinal in (False, "auto"):
            self.output = StackedLinear(self.count, features, self.classes)
        if ordinal in (True, "auto"):
            self.score = StackedLinear(self.count, features, 1)
            self.thresholds = nn.Parameter(torch.zeros(self.count * self.classes))

    def forward(self, h: Tensor, m: Tensor, batch: Batch) -> Verdict:
        """`h` is [S, H, D]. `m` [1 + P, width] holds MEAN and then the batch's photos."""
        m = m[:, None]
        if self.training and self.photo_dropout.rate:
            m = self.photo_dropout(m.expand(-1, self.count, -1))  # each head has its own mask
        d, beta, gamma = self._attend(h, m, batch)
        if self.photo_path != "none":
            d = torch.cat([d, self._from_photos(d, m[1:], batch)], -1)
        d = self.dropout(d)
        logits = []
        if self.output:
            logits.append(self.output(d))
        if self.score:
            logits.append(self._along_scale(self.score(d)))
        return Verdict(torch.cat(logits, 1), beta, gamma)

    def _attend(self, h: Tensor, m: Tensor, batch: Batch) -> Attended:
        owners = batch.review_of_sentence
        if isinstance(self.attention, VisualAspectAttention):
            return self.attention(h, owners, m, batch.slots, self._log_counts(batch.slots, m.dtype))
        # No photo points, so all of the weight goes to slot 0.
        d, alpha = self.attention(h, owners, batch.size)
        slots = batch.slots.shape[1]
        gamma = alpha.new_zeros(batch.size, slots, self.count)
        gamma[:, 0] = 1
        return Attended(d, alpha[:, None].expand(-1, slots, -1), gamma)

    def _log_counts(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """The logarithm of how often each slot counts: a photo's once, and an empty one never.

        The paper fills every free slot with MEAN. Those slots are all alike, so with `fill_slots`
        slot 0 stands for them and counts that many times.
        """
        has_photo = slots > 0
        log_counts = torch.where(has_photo, 0.0, -math.inf).to(dtype)
        if self.config.fill_slots:
            free = self.config.max_photos + 1 - has_photo.sum(1)
            log_counts[:, 0] = free.to(dtype).log()
        else:
            log_counts[:, 0] = 0
        return log_counts

    def _from_photos(self, d: Tensor, m: Tensor, batch: Batch) -> Tensor:
        """The photos' own say, which attention alone cannot give in a review of one sentence."""
        if self.photo_path == "gate":
            evidence = _photo_average(F.gelu(self.evidence(m)), batch)
            return torch.sigmoid(self.gate(d)) * evidence
        pool = _photo_average if self.photo_path == "average" else _photo_maximum
        return pool(m, batch).expand(-1, self.count, -1)

    def _along_scale(self, score: Tensor) -> Tensor:
        """Adjacent-category logits. Up to a constant they are -(place - score)² / 2, so the class
        nearest to the score is likeliest, and a threshold makes a class commoner or rarer."""
        places = torch.linspace(-SCALE_END, SCALE_END, self.classes, device=score.device)
        thresholds = THRESHOLD_GAIN * self.thresholds.view(self.count, self.classes)
        return score * places + thresholds - places**2 / 2


def _photo_average(m: Tensor, batch: Batch) -> Tensor:
    """Over each review's photos; zero where it has none."""
    counts = (batch.slots > 0).sum(1).clamp(min=1)
    return segment_sum(m, batch.review_of_photo, batch.size) / counts[:, None, None]


def _photo_maximum(m: Tensor, batch: Batch) -> Tensor:
    owners = batch.review_of_photo[:, None, None].expand_as(m)
    zeros = m.new_zeros(batch.size, *m.shape[1:])
    return zeros.scatter_reduce(0, owners, m, "amax", include_self=False)
