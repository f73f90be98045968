"""`torch.compile`, once a job has run long enough to repay it, and only if it proves quicker."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from vistaray.models.devices import seconds

Forward = Callable[[Tensor], Tensor]
COMPILE_AFTER_SECONDS = 120.0  # about twice what compiling a backbone takes
ALLOWED_ERROR = 0.03  # relative to the features' length: a cosine of 0.9995


class CompiledIfItPays:
    """Tried on batches of `full` rows, `after` seconds from the first of them. Any other size runs
    eagerly, so nothing is compiled twice."""

    def __init__(self, eager: Forward, full: int, after: float = COMPILE_AFTER_SECONDS) -> None:
        self.eager = eager
        self.full = full
        self.after = after
        self.chosen: Forward | None = None
        self.began: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) != self.full:
            return self.eager(x)
        self.began = self.began or time.monotonic()
        if self.chosen is None and time.monotonic() - self.began >= self.after:
            self.chosen = self._quicker_way(x)
        return (self.chosen or self.eager)(x)

    def _quicker_way(self, x: Tensor) -> Forward:
        try:
            compiled = torch.compile(self.eager, dynamic=False)
            found = compiled(x)
        except Exception:  # no compiler, an older card, or a model that does not trace
            return self.eager
        expected = self.eager(x).float()
        agrees = (found - expected).norm() <= ALLOWED_ERROR * expected.norm()  # false for NaN
        if not agrees:
            return self.eager
        return min(self.eager, compiled, key=lambda forward: seconds(lambda: forward(x)))
