"""VistaNet (Truong and Lauw, AAAI 2019). Every preset and ablation is a setting of these parts."""

import torch
from torch import Tensor, nn

from vistaray.models.kernels.stacked import StackedLinear
from vistaray.models.layers import Standardize
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Batch, Shape
from vistaray.models.vistanet.heads import Heads, Verdict
from vistaray.models.vistanet.readers import READERS
from vistaray.models.vistanet.upgrades import upgrade_weights


class VistaNet(nn.Module):
    mean_photo: Tensor  # MEAN
    head_weights: Tensor  # of each head's logits in a prediction; their sum is 1 / temperature

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.config = config
        self.reader = READERS[config.reader](config, shape)
        self.standardize = Standardize(shape.photo_width)
        self.heads = Heads(config, shape, self.reader.width)
        if config.initial_weights == "glorot":
            self.apply(_start_as_tensorflow)
        self.register_buffer("mean_photo", torch.zeros(shape.photo_width))
        head_weights = torch.ones(config.all_heads) / config.all_heads
        if self.heads.has_both_outputs:  # the scores count only once validation has shown a scale
            head_weights = torch.cat([head_weights, torch.zeros(config.all_heads)])
        self.register_buffer("head_weights", head_weights)
        self.register_load_state_dict_pre_hook(upgrade_weights)

    def read(self, batch: Batch) -> tuple[Verdict, Tensor | None]:
        """The heads' verdict, and the weights of words if the reader attends to them."""
        h, alpha = self.reader(batch)
        photos = batch.photo_features.view(len(batch.review_of_photo), len(self.mean_photo))
        m = self.standardize(torch.cat([self.mean_photo[None], photos]))
        return self.heads(h, m, batch), alpha

    def forward(self, batch: Batch) -> Tensor:
        """The logits of each head's outputs. Each has its own loss, so that their errors differ."""
        verdict, _ = self.read(batch)
        return verdict.logits

    def head_shares(self) -> Tensor:
        """[heads]: each one's part in a prediction, over all of its outputs."""
        weights = self.head_weights.view(-1, self.heads.count).sum(0)
        return weights / weights.sum()

    def probabilities(self, logits: Tensor) -> Tensor:
        weights = self.head_weights.to(logits.device)
        return torch.softmax(logits.mT.double() @ weights.double(), 1)


def _start_as_tensorflow(layer: nn.Module) -> None:
    """Glorot's uniform weights, and biases of zero."""
    if not isinstance(layer, nn.Linear):
        return
    for weight in layer.weight.chunk(layer.layers if isinstance(layer, StackedLinear) else 1):
        nn.init.xavier_uniform_(weight.detach())
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
