"""Embedders with a closed form, for DMAN to be compared with."""

import torch
from torch import Tensor

from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Embedder, Seen, Shape
from vistaray.models.metrics import mean_average_precision

Sample = tuple[Tensor, Tensor]  # photo summaries and tag flags


def _ridged(x: Tensor, strength: float) -> Tensor:
    covariance = x.T @ x / len(x)
    return covariance + strength * covariance.diagonal().mean().clamp(min=1e-6) * torch.eye(
        x.shape[1]
    )


def ridge_weights(x: Tensor, targets: Tensor, strength: float) -> Tensor:
    return torch.linalg.solve(_ridged(x, strength), x.T @ targets / len(x)).contiguous()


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
        self.rates = train[1].mean(0)

        def score(ridge: float) -> float:
            self.solve(train[0], train[1] - self.rates, ridge)
            return mean_average_precision(valid[1].numpy(), (valid[0] @ self.to_tags).numpy())

        score(max((0.01, 0.1, 0.3, 1.0, 3.0, 10.0), key=score))

    def logits(self, seen: Seen) -> Tensor:
        """The scores estimate probabilities but can leave 0 to 1; this keeps their order."""
        return (4 * (seen.summary @ self.to_tags + self.rates) - 2)[:, None]


class PlainEmbedder(LinearEmbedder):
    """The frozen features as they are, and ridge regression from them to the tags."""

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        self.width = shape.summary_width

    def solve(self, x: Tensor, tags: Tensor, ridge: float) -> None:
        self.to_tags = ridge_weights(x, tags, ridge)

    def forward(self, seen: Seen) -> tuple[Tensor, Tensor]:
        return seen.summary, self.logits(seen)


class CcaEmbedder(LinearEmbedder):
    """Canonical correlation analysis of photo features and tags."""

    photo_axes: Tensor
    queries: Tensor

    def __init__(self, config: DmanConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        self.width = min(128, shape.summary_width, len(shape.tags))
        self.register_buffer("photo_axes", torch.zeros(shape.summary_width, self.width))
        self.register_buffer("queries", torch.zeros(len(shape.tags), self.width))

    def solve(self, x: Tensor, tags: Tensor, ridge: float) -> None:
        white_x, white_t = (torch.linalg.cholesky(_ridged(m, ridge)).inverse().T for m in (x, tags))
        left, correlation, right = torch.linalg.svd(white_x.T @ (x.T @ tags / len(x)) @ white_t)
        self.photo_axes = white_x @ left[:, : self.width]
        tag_axes = white_t @ right[: self.width].T * correlation[: self.width]
        self.queries = tag_axes - self.rates @ tag_axes
        self.to_tags = self.photo_axes @ self.queries.T / 100

    def forward(self, seen: Seen) -> tuple[Tensor, Tensor]:
        return seen.summary @ self.photo_axes, self.logits(seen)

    def distances(self, embedding: Tensor, tags: Tensor) -> Tensor:
        return torch.cdist(embedding, self.queries.to(embedding.device)) ** 2
