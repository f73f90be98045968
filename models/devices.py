"""Where tensors live, in what precision they are multiplied, and how they get there."""

import ctypes
import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU


def half_type(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; else float16 on a GPU, float32 on a
    CPU."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def gpu_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Autocast, if that is a GPU and a half type."""
    enabled = device.type == "cuda" and dtype != torch.float32
    return torch.autocast(device.type, dtype, enabled=enabled)


def training_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast to bfloat16 on GPUs that have it. Unlike float16 it needs no loss scaling."""
    enabled = device.type == "cuda" and half_type(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@cache
def _copier(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to a GPU through pinned memory, so that the host does not wait for the card. A large
    array goes on a stream of its own, while the card is still at work on the previous batch."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type != "cuda":
        return tensor
    if array.nbytes < 1 << 20:
        return tensor.pin_memory().to(device, non_blocking=True)
    with torch.cuda.stream(_copier(device)):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    (working := torch.cuda.current_stream(device)).wait_stream(_copier(device))
    tensor.record_stream(working)
    return tensor


def seconds(work: Callable[[], Any]) -> float:
    """The least of three times, each until the card is done too."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


class Features:
    """Rows of a float16 array, often memory-mapped. A GPU with room keeps the whole array."""

    def __init__(self, array: np.ndarray, device: torch.device, room: float = 0.0) -> None:
        self.array, self.device = array, device
        self.resident: torch.Tensor | None = None
        if device.type == "cuda" and array.nbytes < room * torch.cuda.mem_get_info(device)[0]:
            self.resident = torch.empty(array.shape, dtype=torch.float16, device=device)
            for start in range(0, len(array), 4096):
                self.resident[start : start + 4096] = send(array[start : start + 4096], device)

    def __getitem__(self, rows: np.ndarray) -> torch.Tensor:
        if self.resident is not None:
            return self.resident[send(rows, self.device)].float()
        return send(self.array[rows], self.device).float()


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each freed tensor, whose pages would fault in again next batch."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_max, 0)
