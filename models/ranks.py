"""The processes that train together. With no process group, each method is a plain call."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def _share(self, rows: np.ndarray) -> np.ndarray:
        """Equal slices. The last are filled with repeats, which the callers cut off again."""
        each = ceil(len(rows) / self.size)
        filled = np.resize(rows, each * self.size)
        return filled[self.rank * each : (self.rank + 1) * each]

    def forward(self, run: Callable[[np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
        """`run(rows)`, each rank computing a slice and keeping that slice's gradient path.

        Every rank then takes the whole batch's loss, so its slice's gradient is complete with no
        second exchange. Summed over ranks, the gradients are those of one worker.
        """
        if self.size == 1:
            return run(rows)
        mine = run(self._share(rows)).contiguous()
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(parts, mine.detach())
        parts[self.rank] = mine
        return torch.cat(parts)[: len(rows)]

    @torch.no_grad()
    def infer(self, run: Callable[[np.ndarray], Tensor], rows: np.ndarray, batch: int) -> Tensor:
        """`run` over many rows, each counted once, gathered on every rank's CPU."""
        step = batch * self.size
        parts = (self.forward(run, rows[at : at + step]) for at in range(0, len(rows), step))
        return torch.cat([part.float().cpu() for part in parts])

    def agree(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
