"""Whether a kernel may run: the user can switch them all off, and one that leans on a library's
private names must first agree with eager torch, on a tiny input."""

import logging
import os
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

SWITCH = "VISTARAY_EAGER"
# The largest error allowed, as a share of the result's length. Rounding gives a tenth of it or
# less, and a wrong operator gives about 1.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.03}

# Runs a kernel and the eager code on one input, and gives pairs of their results, in that order.
Trial = Callable[[], Iterable[tuple[Tensor, Tensor]]]

_verdicts: dict[str, bool] = {}


def switched_on() -> bool:
    return os.environ.get(SWITCH, "") in ("", "0")


def usable(kernel: str, trial: Trial) -> bool:
    """The trial runs once in a process for each name. If it fails, the log says why."""
    if not switched_on():
        return False
    if kernel not in _verdicts:
        problem = _problem(trial)
        _verdicts[kernel] = problem is None
        if problem:
            logging.getLogger(__name__).warning(
                f"vistaray is using slower, eager torch in place of {kernel}: {problem}"
            )
    return _verdicts[kernel]


def _problem(trial: Trial) -> str | None:
    try:
        with torch.autocast("cpu", enabled=False):  # the caller's would change only one side
            for found, expected in trial():
                if not _agree(found, expected):
                    return "their results differ."
    except Exception as error:  # a private name can change in any way
        return f"{type(error).__name__}: {error}"
    return None


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    error = (found.float() - expected.float()).norm()
    return bool(error <= TOLERANCE[found.dtype] * expected.float().norm())


class Samples:
    """Inputs for a trial. They are the same each time, and leave torch's own generator alone."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=self.dtype, device="cpu")
