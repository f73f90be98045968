"""A network with its optimiser: one training step, and the state needed to repeat it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vistaray.models.devices import training_precision
from vistaray.models.optimizers import clip_gradients, make_optimizer
from vistaray.models.task import Task

WARM_UP = 0.05  # the part of a cosine schedule in which the learning rate rises from zero


class Learner:
    def __init__(self, task: Task) -> None:
        self.task = task
        torch.manual_seed(task.config.seed)
        self.network = task.build().to(task.device)
        self.optimizer = make_optimizer(self.network, task.config)
        self.parallel: nn.Module = self.network
        if task.ranks.size > 1 and task.iterates:
            self.parallel = DistributedDataParallel(
                self.network, forward_sync_buffers=False, gradient_as_bucket_view=True
            )

    def step(self, batch: Any, number: int, total: int) -> Tensor:
        """Take step `number` of `total`. The loss stays on the device, so nothing waits for it."""
        task = self.task
        self._seed_dropout(number)
        self._set_learning_rate(done=(number + 0.5) / total)
        if not self.network.training:
            self.network.train()
        self.optimizer.zero_grad()
        with training_precision(task.device):
            loss = task.loss(self.parallel, batch)
        (loss * task.ranks.size).backward()  # DDP averages the ranks' gradients; we need their sum
        if task.config.clip:
            clip_gradients(self.network.parameters(), task.config.clip)
        self.optimizer.step()
        return loss.detach()

    def _seed_dropout(self, step: int) -> None:
        """A seed that follows from the step leaves no random state for a checkpoint to hold."""
        sequence = np.random.SeedSequence([self.task.config.seed, step, self.task.ranks.rank])
        seed = int(sequence.generate_state(1)[0])
        if self.task.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _set_learning_rate(self, done: float) -> None:
        lr = self.task.config.lr
        if self.task.config.schedule == "cosine":
            rise = min(1, done / WARM_UP)
            lr *= rise * (1 + math.cos(math.pi * done)) / 2
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]

    def optimizer_state(self) -> dict[str, Tensor]:
        slots = self.optimizer.state_dict()["state"]
        return {
            f"{number}.{name}": value
            for number, slot in slots.items()
            for name, value in slot.items()
        }

    def load_optimizer_state(self, tensors: dict[str, Tensor]) -> None:
        slots: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            number, name = key.split(".")
            slots.setdefault(int(number), {})[name] = value
        name_of = {weight: name for name, weight in self.network.named_parameters()}
        groups = self.optimizer.param_groups
        names = [[name_of[weight] for weight in group["params"]] for group in groups]
        slots = self.task.upgraded_slots(names, slots)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": slots})
