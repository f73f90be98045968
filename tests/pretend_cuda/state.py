"""What kind of card is pretended, and what has been done on it."""

import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

NAME = "Pretend card"
L4_MEMORY = 22 << 30
L4_CAPABILITY = (8, 9)
T4_CAPABILITY = (7, 5)  # has no bfloat16
OLDEST_CAPABILITY = (7, 5)  # that torch has kernels for


class Kernel(NamedTuple):
    name: str
    dtype: torch.dtype | None  # of its first input


@dataclass
class Card:
    capability: tuple[int, int] = L4_CAPABILITY
    memory: int = L4_MEMORY
    kernels: list[Kernel] = field(default_factory=list)
    waits: Counter = field(default_factory=Counter)  # of the host for the card, by cause and line
    uploaded: int = 0  # bytes
    used: int = 0  # bytes
    peak: int = 0
    pinned: weakref.WeakSet = field(default_factory=weakref.WeakSet)  # storages on the host
    _counted: weakref.WeakSet = field(default_factory=weakref.WeakSet)

    def reset_counts(self):
        self.kernels = []
        self.waits = Counter()
        self.uploaded = 0
        self.peak = self.used

    def allocate(self, storage):
        """Count a storage until it is freed. Views share theirs."""
        if storage in self._counted:
            return
        size = storage.nbytes()
        if self.used + size > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._counted.add(storage)
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.used -= size

    def wait(self, cause):
        """Note a wait, with the last line outside torch that led to it."""
        inside = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
        for frame, line in traceback.walk_stack(None):
            path = frame.f_code.co_filename
            if not path.startswith(inside):
                self.waits[f"{cause} at {'/'.join(Path(path).parts[-2:])}:{line}"] += 1
                return


card = Card()
