"""What the training loop asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from vistaray.models.config import Config
from vistaray.models.metrics import Scores
from vistaray.models.ranks import Ranks

Outputs = dict[str, np.ndarray]
NetworkT = TypeVar("NetworkT", bound=nn.Module)
BatchT = TypeVar("BatchT")  # says which rows one step trains on

CARD_ROOM = 0.5  # features may take this part of a worker's share of a card; the rest is to train


class Finding(NamedTuple):
    """Something that validation decided about the user's data."""

    summary: str  # one sentence for the user
    facts: dict[str, bool | float]


class Task(ABC, Generic[NetworkT, BatchT]):
    config: Config
    device: torch.device
    ranks: Ranks
    splits: dict[str, np.ndarray]
    iterates = True  # False where `build` already gives the fitted network

    @abstractmethod
    def build(self) -> NetworkT:
        """A fresh network. The caller has seeded torch."""

    @abstractmethod
    def one_pass(self, rng: np.random.Generator, batch_size: int) -> list[BatchT]:
        """Global batches that cover the training rows once."""

    @abstractmethod
    def loss(self, network: Callable[..., Any], batch: BatchT) -> Tensor:
        """The whole batch's loss, the same on every rank. `network` may be wrapped in DDP."""

    @abstractmethod
    def validate(self, network: NetworkT) -> Scores:
        """Validation scores between epochs."""

    @abstractmethod
    def finish(self, network: NetworkT) -> None:
        """Fit what comes after the best epoch is known, such as calibration."""

    @abstractmethod
    def evaluate(self, network: NetworkT, split: str) -> tuple[Scores, Outputs]:
        """A finished network's scores, and the outputs behind them."""

    def findings(self, network: NetworkT) -> dict[str, Finding]:
        """What a finished network decided, by topic."""
        return {}

    def upgraded_slots(
        self, names: list[list[str]], slots: dict[int, dict[str, Tensor]]
    ) -> dict[int, dict[str, Tensor]]:
        """The optimiser's state as an earlier release saved it, for today's network. `names` lists
        the weights of each of the optimiser's groups; `slots` is keyed by their running number."""
        return slots

    def photo_owners(self) -> np.ndarray:
        """The row whose photos each row gets: itself or, as a control, another in its split."""
        owners = np.arange(1 + max(rows.max(initial=0) for rows in self.splits.values()))
        if self.config.shuffle_photos:
            rng = np.random.default_rng(self.config.seed)
            for rows in self.splits.values():
                owners[rows] = rng.permutation(rows)
        return owners

    def batches(self, epoch: int) -> list[BatchT]:
        """A pure function of seed and epoch. A small table is repeated to reach `min_steps`."""
        config = self.config
        rng = np.random.default_rng([config.seed, epoch])
        batches = self.one_pass(rng, config.batch_size)
        while len(batches) * config.epochs < config.min_steps:
            batches += self.one_pass(rng, config.batch_size)
        return batches
