"""Embedders with a closed form, for DMAN to be compared with."""

import torch
from torch import Tensor

from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Embedder, PhotoBatch, Shape
from vistaray.models.metrics import mean_average_precision

Sample = tuple[Tensor, Tensor]  # photo summaries and tag flags
RIDGE_STRENGTHS = (1.0, 0.01, 0.1, 0.3, 3.0, 10.0)  # the first wins if validation cannot tell
LEAST_VARIANCE = 1e-6  # keeps the covariance of constant features invertible


def _ridged_covariance(x: Tensor, strength: float) -> Tensor:
    """`strength` is a multiple of the mean variance, so the features' scale does not matter."""
    covariance = x.T @ x / len(x)
    variance = covariance.diagonal().mean().clamp(min=LEAST_VARIANCE)
    return covariance + strength * variance * torch.eye(x.shape[1])


def ridge_weights(x: Tensor, targets: Tensor, strength: float) -> Tensor:
    return torch.linalg.solve(_ridged_covariance(x, strength), x.T @ targets / len(x)).contiguous()


def _whitening(x: Tensor, strength: float) -> Tensor:
    return torch.linalg.cholesky(_ridged_covariance(x, strength)).inverse().T


class LinearEmbedder(Embedder):
    """Tag scores are linear in the photo's summary, with a ridge chosen on validation."""

    to_tags: Tensor
    rates: Tensor

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("to_tags", torch.zeros(shape.summary_width, len(shape.tags)))
        self.register_buffer("rates", torch.zeros(len(shape.tags)))

    def solve(self, x: Tensor, tags: Tensor, ridge: float) -> None:
        raise NotImplementedError

    def fit(self, train: Sample, valid: Sample) -> None:
        summaries, tags = train
        valid_summaries, valid_tags = valid
        self.rates = tags.mean(0)
        centred_tags = tags - self.rates

        def score(ridge: float) -> float:
            self.solve(summaries, centred_tags, ridge)
            estimates = valid_summaries @ self.to_tags
            return mean_average_precision(valid_tags.numpy(), estimates.numpy())

        self.solve(summaries, centred_tags, max(RIDGE_STRENGTHS, key=score))

    def logits(self, photos: PhotoBatch) -> Tensor:
        """The scores estimate probabilities but can leave 0 to 1, where they have no logit. The
        logit's tangent at one half keeps their order."""
        probabilities = photos.summary @ self.to_tags + self.rates
        return (4 * probabilities - 2)[:, None]


class PlainEmbedder(LinearEmbedder):
    """The frozen features as they are, and ridge regression from them to the tags."""

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        self.width = shape.summary_width

    def solve(self, x: Tensor, tags: Tensor, ridge: float) -> None:
        self.to_tags = ridge_weights(x, tags, ridge)

    def forward(self, photos: PhotoBatch) -> tuple[Tensor, Tensor]:
        return photos.summary, self.logits(photos)


class CcaEmbedder(LinearEmbedder):
    """Canonical correlation analysis of photo features and tags."""

    MOST_AXES = 128  # as wide as the default preset's embedding
    SCORE_SCALE = 100  # products over so many axes would saturate the sigmoid, and so tie
    photo_axes: Tensor
    queries: Tensor  # each tag's one-hot vector, mapped into the shared space

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        self.width = min(self.MOST_AXES, shape.summary_width, len(shape.tags))
        self.register_buffer("photo_axes", torch.zeros(shape.summary_width, self.width))
        self.register_buffer("queries", torch.zeros(len(shape.tags), self.width))

    def solve(self, x: Tensor, tags: Tensor, ridge: float) -> None:
        whiten_photos = _whitening(x, ridge)
        whiten_tags = _whitening(tags, ridge)
        covariance = x.T @ tags / len(x)
        left, correlations, right = torch.linalg.svd(whiten_photos.T @ covariance @ whiten_tags)
        self.photo_axes = whiten_photos @ left[:, : self.width]
        tag_axes = whiten_tags @ right[: self.width].T * correlations[: self.width]
        self.queries = tag_axes - self.rates @ tag_axes
        self.to_tags = self.photo_axes @ self.queries.T / self.SCORE_SCALE

    def forward(self, photos: PhotoBatch) -> tuple[Tensor, Tensor]:
        return photos.summary @ self.photo_axes, self.logits(photos)

    def distances(self, embedding: Tensor, tags: Tensor) -> Tensor:
        return torch.cdist(embedding, self.queries.to(embedding.device)) ** 2
