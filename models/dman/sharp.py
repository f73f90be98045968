"""The default preset's embedder. It is called sharp because nothing caps a region's share of a
tag's attention, as the paper's tanh does."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.dman.baselines import ridge_weights
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Embedder, PhotoBatch, RegionDropout, Shape
from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.evidence import ChunkedRegionEvidence
from vistaray.models.kernels.linear import Linear, linear

# Each view's weight in a tag's logit. Calibration starts from these and fits them on validation.
REGION_WEIGHT = 1.0  # trained as a logit, so it counts as it is
TRUNK_WEIGHT = 0.0  # that view is there to train the trunk; no map could show its evidence
RIDGE_WEIGHT = 2.5  # above 1, since a ridge shrinks its estimates towards 0
RIDGE_STRENGTH = 1.0  # as a multiple of the features' mean variance
OWN_VECTOR_SPREAD = 0.02  # small, so that a tag starts out as its meaning


class TagVectors(nn.Module):
    """A vector for each tag: mostly a function of its meaning, so rare tags learn from their
    kin."""

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        self.shared = Linear(shape.meaning_width, width) if shape.meaning_width else None
        self.own = nn.Parameter(torch.empty(len(shape.tags), width).normal_() * OWN_VECTOR_SPREAD)

    def forward(self, meanings: Tensor) -> Tensor:
        return self.own + self.shared(meanings) if self.shared else self.own


class SharpEmbedder(Embedder):
    """Three views of the tags:

    1. Regions. A tag's evidence is a soft maximum of its scores over the regions.
    2. Trunk. One hidden layer on the whole photo, from which the embedding comes too.
    3. Ridge regression on the photo's summary, which learns rare tags better than descent does.
    """

    view_weights = (REGION_WEIGHT, TRUNK_WEIGHT, RIDGE_WEIGHT)
    trained_views = 2
    prior: Tensor  # each tag's logit before the photo is looked at
    ridge: Tensor

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        self.width = config.second_size
        self.attention = config.attention
        hidden = config.hidden_size
        trunk_width = 2 * hidden
        self.region = Linear(shape.region_width, hidden)
        self.trunk = Linear(shape.summary_width + hidden, trunk_width)
        self.embed = Linear(trunk_width, self.width)
        self.local_tags = TagVectors(shape, hidden)
        self.whole_tags = TagVectors(shape, trunk_width)
        self.bias = nn.Parameter(torch.zeros(self.trained_views, len(shape.tags)))
        self.register_buffer("prior", torch.zeros(len(shape.tags)))
        self.register_buffer("ridge", torch.zeros(shape.summary_width, len(shape.tags)))
        self.evidence = ChunkedRegionEvidence()
        self.dropout = Dropout(config.dropout)
        self.region_dropout = RegionDropout(config.dropout)

    def start_from(self, summaries: Tensor, tags: Tensor) -> None:
        """Fit the parts that have a closed form."""
        # One more photo with the tag and one more without keep every rate off 0 and 1.
        rates = (tags.sum(0) + 1) / (len(tags) + 2)
        self.prior = torch.logit(rates)
        # Divided by their spread, rare tags get scores of the same size as common ones.
        surprises = (tags - rates) / rates.sqrt()
        self.ridge = ridge_weights(summaries, surprises, RIDGE_STRENGTH)

    def _hidden_regions(self, photos: PhotoBatch) -> Tensor:
        """[B, D, H]"""
        return self.region_dropout(F.gelu(self.region(photos.regions)))

    def forward(self, photos: PhotoBatch) -> tuple[Tensor, Tensor]:
        hidden = self._hidden_regions(photos)
        region_tags = self.local_tags(photos.meanings)
        looked_at = hidden if self.attention else hidden.mean(1, keepdim=True)
        region_view = self.evidence(looked_at, region_tags)

        whole_photo = self.dropout(torch.cat([photos.summary, hidden.amax(1)], 1))
        trunk = self.dropout(F.gelu(self.trunk(whole_photo)))
        trunk_view = linear(trunk, self.whole_tags(photos.meanings))

        trained = torch.stack([region_view, trunk_view], 1) + self.bias + self.prior
        ridge_view = photos.summary @ self.ridge
        logits = torch.cat([trained, ridge_view[:, None]], 1)
        return F.normalize(self.embed(trunk)), logits

    def maps(self, photos: PhotoBatch, summary_terms: Tensor | None = None) -> Tensor:
        """Each region's evidence in the two views that count."""
        if not self.attention:
            return super().maps(photos)
        scores = linear(self._hidden_regions(photos), self.local_tags(photos.meanings))  # [B, D, L]
        if summary_terms is not None:
            ridge_on_regions = self.ridge[-summary_terms.shape[2] :]
            scores = scores + RIDGE_WEIGHT * summary_terms @ ridge_on_regions
        centred = scores - scores.mean(1, keepdim=True)
        return torch.softmax(_blurred(centred.mT), 2)


def _blurred(scores: Tensor) -> Tensor:
    """[B, L, D], blurred if the regions form a square. A transformer's patches just outside an
    object see that object too, and would often hold the peak."""
    side = math.isqrt(scores.shape[2])
    if side**2 != scores.shape[2] or side <= 2:
        return scores
    steps_apart = (torch.arange(side)[:, None] - torch.arange(side)).abs().to(scores)
    along_one_side = (2 - steps_apart).clamp(min=0) / 4  # 1/4, 1/2, 1/4
    return scores @ torch.kron(along_one_side, along_one_side)
