"""Label classifiers. They read the embedding but send no gradient into it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.dman.embedders import PhotoBatch, RegionDropout, Shape
from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.linear import Linear
from vistaray.models.layers import Standardize
from vistaray.models.metrics import mean_average_precision

FIRST_WIDTH = 512  # the paper gives the number of layers, but not their sizes
SECOND_WIDTH = 256


def three_layers(inputs: int, labels: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        Dropout(dropout),
        Linear(inputs, FIRST_WIDTH),
        nn.GELU(),
        Dropout(dropout),
        Linear(FIRST_WIDTH, SECOND_WIDTH),
        nn.GELU(),
        Dropout(dropout),
        Linear(SECOND_WIDTH, labels),
    )


class EmbeddingClassifier(nn.Module):
    """The paper's: three layers, trained after the embedding is frozen."""

    view_weights = (1.0,)
    # The paper does not say how it is trained. Every embedder gets the same, to compare fairly.
    EPOCHS = 20
    BATCH = 128
    FEWEST_STEPS_IN_EPOCH = 10  # a small table is repeated
    PEAK_LR = 2e-3
    WARM_UP = 0.1  # the share of the steps in which the rate climbs to its peak
    WEIGHT_DECAY = 0.05

    def __init__(self, width: int, labels: int, dropout: float) -> None:
        super().__init__()
        self.standardize = Standardize(width)
        self.layers = three_layers(width, labels, dropout)

    def forward(self, embedding: Tensor) -> Tensor:
        """[B, 1, labels]"""
        return self.layers(self.standardize(embedding))[:, None]

    def fit(self, train: tuple[Tensor, Tensor], valid: tuple[Tensor, Tensor]) -> None:
        """From embeddings and label flags. Keeps the epoch with the best validation mAP, or the
        last if there are no such rows."""
        embeddings, labels = train
        count = len(embeddings)
        device = self.standardize.mean.device
        self.standardize.fit(embeddings.numpy(), torch.arange(count).numpy())
        self.to(device).requires_grad_(True)

        repeats = math.ceil(self.FEWEST_STEPS_IN_EPOCH * self.BATCH / count)
        steps = self.EPOCHS * math.ceil(repeats * count / self.BATCH)
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=self.WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.PEAK_LR, steps, pct_start=self.WARM_UP
        )

        best_score = -math.inf
        best_weights = self.state_dict()
        for _ in range(self.EPOCHS):
            self.train()
            order = torch.randperm(repeats * count) % count
            for rows in order.split(self.BATCH):
                optimizer.zero_grad()
                logits = self(embeddings[rows].to(device))[:, 0]
                F.binary_cross_entropy_with_logits(logits, labels[rows].to(device)).backward()
                optimizer.step()
                schedule.step()
            score = self._score(*valid)
            if score >= best_score:
                best_score = score
                best_weights = {name: value.clone() for name, value in self.state_dict().items()}
        self.load_state_dict(best_weights)
        optimizer.zero_grad()  # the embedder may train on, and must not clip by these gradients
        self.requires_grad_(False)

    @torch.no_grad()
    def _score(self, embeddings: Tensor, labels: Tensor) -> float:
        self.eval()
        logits = self(embeddings.to(self.standardize.mean.device))[:, 0]
        return mean_average_precision(labels.numpy(), logits.cpu().numpy())


class FullClassifier(nn.Module):
    """Two views of the labels, each with its own loss:

    1. Three layers on the embedding, the photo's summary and its own tags.
    2. Each label attends over the regions, which finds small things.
    """

    view_weights = (1 / 3, 2 / 3)  # an average that leans on the regions, until it is calibrated
    # Each of the summary's hundreds of values is about 1 in size. Beside them, the embedding and
    # the tags would be drowned out as vectors of length 1, so they are given this length.
    INPUT_LENGTH = 8

    def __init__(self, width: int, shape: Shape, hidden: int, dropout: float) -> None:
        super().__init__()
        labels = len(shape.labels)
        tags_width = shape.meaning_width or len(shape.tags)
        self.layers = three_layers(width + shape.summary_width + tags_width, labels, dropout)
        self.region = Linear(shape.region_width, hidden)
        self.attend = Linear(hidden, 2 * labels)  # for each label, where to look and what is there
        self.region_dropout = RegionDropout(dropout)
        self.share_without_tags = dropout

    def forward(self, embedding: Tensor, photos: PhotoBatch, own_tags: Tensor) -> Tensor:
        """[B, 2, labels]"""
        whole_view = self._whole_view(embedding, photos, own_tags)
        return torch.stack([whole_view, self._region_view(photos)], 1)

    def _whole_view(self, embedding: Tensor, photos: PhotoBatch, own_tags: Tensor) -> Tensor:
        if self.training:  # some photos lose their tags, as they may in use
            keeps_tags = torch.rand_like(own_tags[:, :1]) >= self.share_without_tags
            own_tags = own_tags * keeps_tags
        if photos.meanings.shape[1]:
            own_tags = own_tags @ photos.meanings
        inputs = [
            self.INPUT_LENGTH * F.normalize(embedding),
            photos.summary,
            self.INPUT_LENGTH * F.normalize(own_tags),
        ]
        return self.layers(torch.cat(inputs, 1))

    def _region_view(self, photos: PhotoBatch) -> Tensor:
        hidden = self.region_dropout(F.gelu(self.region(photos.regions)))
        where, what = self.attend(hidden).chunk(2, 2)  # each [B, D, labels]
        return (torch.softmax(where, 1) * what).sum(1)
