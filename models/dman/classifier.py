"""Label classifiers. They read the embedding but send no gradient into it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.dman.embedders import Seen, Shape
from vistaray.models.kernels.linear import Linear
from vistaray.models.layers import Dropout, Standardize
from vistaray.models.metrics import mean_average_precision


def three_layers(inputs: int, labels: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        *(Dropout(dropout), Linear(inputs, 512), nn.GELU()),
        *(Dropout(dropout), Linear(512, 256), nn.GELU()),
        *(Dropout(dropout), Linear(256, labels)),
    )


class EmbeddingClassifier(nn.Module):
    """The paper's: three layers, trained after the embedding is frozen."""

    EPOCHS, BATCH = 20, 128

    def __init__(self, width: int, labels: int, dropout: float) -> None:
        super().__init__()
        self.standardize, self.layers = Standardize(width), three_layers(width, labels, dropout)

    def forward(self, embedding: Tensor) -> Tensor:
        return self.layers(self.standardize(embedding))

    def fit(self, train: tuple[Tensor, Tensor], valid: tuple[Tensor, Tensor]) -> None:
        """Keep the epoch with the best validation mAP, or the last if there are no such rows."""
        (x, y), device = train, self.standardize.mean.device
        self.standardize.fit(x.numpy(), torch.arange(len(x)).numpy())
        self.to(device).requires_grad_(True)
        passes = -(-10 * self.BATCH // len(x))  # at least ten steps an epoch
        steps = self.EPOCHS * -(-passes * len(x) // self.BATCH)
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1)
        best = -1.0, self.state_dict()
        for _ in range(self.EPOCHS):
            self.train()
            for rows in (torch.randperm(passes * len(x)) % len(x)).split(self.BATCH):
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(
                    self(x[rows].to(device)), y[rows].to(device)
                ).backward()
                optimizer.step()
                schedule.step()
            with torch.no_grad():
                logits = self.eval()(valid[0].to(device)).cpu()
            if (score := mean_average_precision(valid[1].numpy(), logits.numpy())) >= best[0]:
                best = score, {name: value.clone() for name, value in self.state_dict().items()}
        self.load_state_dict(best[1])


class FullClassifier(nn.Module):
    """Two views, each with its own loss. One reads the embedding, the frozen features and the
    photo's own tags. In the other each label attends over the regions, which finds small things."""

    def __init__(self, width: int, shape: Shape, size: int, dropout: float) -> None:
        super().__init__()
        own_tags = shape.meaning_width or len(shape.tags)
        self.layers = three_layers(
            width + shape.summary_width + own_tags, len(shape.labels), dropout
        )
        self.region = Linear(shape.region_width, size)
        self.attend = Linear(size, 2 * len(shape.labels))
        self.dropout, self.rate = Dropout(dropout), dropout

    def forward(self, embedding: Tensor, seen: Seen, tags: Tensor) -> Tensor:
        """[B, 2, labels]. Some photos lose their tags in training, as they may in use."""
        if self.training:
            tags = tags * (torch.rand_like(tags[:, :1]) >= self.rate)
        told = F.normalize(tags @ seen.meanings if seen.meanings.shape[1] else tags)
        flat = self.layers(torch.cat([8 * F.normalize(embedding), seen.summary, 8 * told], 1))
        h = F.gelu(self.region(seen.regions))
        where, what = self.attend(h * self.dropout(torch.ones_like(h[:, :1]))).chunk(2, 2)
        return torch.stack([flat, (torch.softmax(where, 1) * what).sum(1)], 1)
