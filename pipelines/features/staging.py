"""A table's features, copied once to each training node and mapped into memory."""

import math
import os
from dataclasses import dataclass

import numpy as np

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.features.store import Column


@dataclass(frozen=True)
class Selection:
    """The features of one table, in its order."""

    column: Column
    keys: np.ndarray
    shape: tuple[int, ...]

    def staged(self, folder: str) -> np.ndarray:
        """Memory-mapped from one file in `folder`, which the first worker on a node gathers."""
        from filelock import FileLock

        os.makedirs(folder, mode=0o700, exist_ok=True)
        path = f"{folder}/{storage.digest(self.column.folder, self.keys.tobytes())}.f16"
        shape = (len(self.keys), *self.shape)
        with FileLock(f"{path}.lock"):
            if not os.path.exists(path):
                self._gather(f"{path}.partial", shape)
                os.replace(f"{path}.partial", path)
        return np.asarray(np.memmap(path, np.float16, "r", shape=shape))

    def _gather(self, path: str, shape: tuple[int, ...]) -> None:
        size = math.prod(shape) * np.dtype(np.float16).itemsize
        folder = os.path.dirname(path)
        disk = os.statvfs(folder)
        free = disk.f_bavail * disk.f_frsize
        if size > free:
            raise VistarayError(
                f"This table's features need {size / 1e6:,.0f} MB in {folder}, which "
                f"has {free / 1e6:,.0f} MB free. Free some space, or set TMPDIR to a larger disk."
            )
        with open(path, "wb") as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # a mapped write to a full disk kills the process
                os.posix_fallocate(file.fileno(), 0, size)
        mapped = np.memmap(path, np.float16, "r+", shape=shape)
        if not self.column.read_into(mapped, self.keys).all():
            raise VistarayError(
                f"Features have gone from {self.column.folder}. Run the command again."
            )
