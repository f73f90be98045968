"""VistaNet (Truong and Lauw, AAAI 2019). Every preset and ablation is a setting of these parts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vistaray.models.kernels.linear import Linear
from vistaray.models.layers import Dropout, Standardize, segment_sum
from vistaray.models.vistanet.attention import Pool, VisualAspectAttention
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Batch, Shape
from vistaray.models.vistanet.readers import READERS
from vistaray.models.vistanet.upgrades import upgrade_weights


class Verdict(NamedTuple):
    logits: Tensor  # [B, classes]
    beta: Tensor  # [S, J]: each slot's weights over sentences. Slot 0 is MEAN, the text's own view
    gamma: Tensor  # [B, J]


class Head(nn.Module):
    """From sentence vectors and photo features to class logits."""

    def __init__(self, config: VistaNetConfig, shape: Shape, width: int) -> None:
        super().__init__()
        self.config, self.classes = config, len(shape.classes)
        self.path = config.photo_path if shape.photo_width else "none"
        size = config.attention_size
        self.photo_dropout = Dropout(config.dropout if config.photo_dropout else 0)
        self.attention: VisualAspectAttention | Pool = (
            VisualAspectAttention(shape.photo_width, width, size)
            if config.attention == "visual" and shape.photo_width
            else Pool(width, 0 if config.attention == "none" else size)
        )
        if self.path == "gate":
            self.evidence, self.gate = Linear(shape.photo_width, width), nn.Linear(width, 1)
        self.dropout = Dropout(config.dropout)
        extra = {"none": 0, "gate": width}.get(self.path, shape.photo_width)
        self.ordinal = config.ordinal and shape.ordered
        self.output = nn.Linear(width + extra, 1 if self.ordinal else self.classes)
        if self.ordinal:
            self.thresholds = nn.Parameter(torch.zeros(self.classes))

    def forward(self, h: Tensor, m: Tensor, batch: Batch, prior: Tensor) -> Verdict:
        """`m` [1 + P, width] holds MEAN and then the batch's photos."""
        m, owners = self.photo_dropout(m), batch.review_of_sentence
        if isinstance(self.attention, VisualAspectAttention):
            d, beta, gamma = self.attention(h, owners, m, batch.slots, prior)
        else:
            d, weights = self.attention(h, owners, batch.size)
            beta, gamma = weights[:, None].expand(-1, prior.shape[1]), torch.zeros_like(prior)
            gamma[:, 0] = 1
        features = [d] if self.path == "none" else [d, self._from_photos(d, m[1:], batch)]
        logits = self.output(self.dropout(torch.cat(features, 1)))
        if self.ordinal:
            # Adjacent-category logits: one score moves a review along the scale of stars.
            place = torch.linspace(-2, 2, self.classes, device=logits.device)
            logits = logits * place + 10 * self.thresholds - 0.5 * place**2
        return Verdict(logits, beta, gamma)

    def _from_photos(self, d: Tensor, m: Tensor, batch: Batch) -> Tensor:
        """The photos' own say, which attention alone cannot give in a review of one sentence."""
        owners = batch.review_of_photo
        if self.path == "max":
            empty = m.new_zeros(batch.size, m.shape[1])
            return empty.scatter_reduce(
                0, owners[:, None].expand_as(m), m, "amax", include_self=False
            )
        counts = (batch.slots > 0).sum(1, keepdim=True).clamp(min=1)
        if self.path == "average":
            return segment_sum(m, owners, batch.size) / counts
        evidence = segment_sum(nn.functional.gelu(self.evidence(m)), owners, batch.size) / counts
        return torch.sigmoid(self.gate(d)) * evidence


def _start_as_tensorflow(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        nn.init.xavier_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


class VistaNet(nn.Module):
    mean_photo: Tensor
    head_weights: Tensor  # each head's weight in the final logits; their sum is 1 / temperature

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.config = config
        self.reader = READERS[config.reader](config, shape)
        self.standardize = Standardize(shape.photo_width)
        self.heads = nn.ModuleList(
            Head(config, shape, self.reader.width) for _ in range(self.reader.heads)
        )
        if config.initial_weights == "glorot":
            self.apply(_start_as_tensorflow)
        self.register_buffer("mean_photo", torch.zeros(shape.photo_width))
        self.register_buffer("head_weights", torch.full((len(self.heads),), 1 / len(self.heads)))
        self.register_load_state_dict_pre_hook(upgrade_weights)

    def _prior(self, slots: Tensor) -> Tensor:
        """The paper fills every free slot with MEAN. Those slots are all alike, so slot 0 stands
        for them and counts that many times. The other presets count MEAN once."""
        present = slots > 0
        prior = torch.where(present, 0.0, -math.inf).to(self.mean_photo.dtype)
        free = self.config.max_photos + 1 - present.sum(1)
        prior[:, 0] = free.to(prior.dtype).log() if self.config.fill_slots else 0
        return prior

    def read(self, batch: Batch) -> tuple[list[Verdict], Tensor | None]:
        """Each head's verdict, and the weights of words if the reader attends to them."""
        views, alpha = self.reader(batch)
        photos = batch.photo_features.view(len(batch.review_of_photo), len(self.mean_photo))
        m = self.standardize(torch.cat([self.mean_photo[None], photos]))
        prior = self._prior(batch.slots)
        return [head(h, m, batch, prior) for head, h in zip(self.heads, views, strict=True)], alpha

    def forward(self, batch: Batch) -> Tensor:
        """[B, heads, classes]. Each head has its own loss, so that their errors differ."""
        return torch.stack([verdict.logits for verdict in self.read(batch)[0]], 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return torch.softmax(logits.mT.double() @ self.head_weights.to(logits.device).double(), 1)
