"""Where tensors live, in what precision they are multiplied, and how they get there."""

import gc
import glob
import logging
import os
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch

from vistaray.models.card_memory import CardMemory
from vistaray.models.errors import VistarayError

CPU = torch.device("cpu")
OWN_STREAM_BYTES = 1 << 20  # a smaller copy is over before a change of streams would be
_card_memory = CardMemory()


@cache
def card_problem() -> str | None:
    """Why torch cannot compute on the visible card, or None if it can. Only running a kernel
    tells: a card with an old driver, or one that torch has no kernels for, is still counted."""
    if not torch.backends.cuda.is_built() and not torch.cuda.is_available():
        return f"this torch ({torch.__version__}) was built without CUDA"
    try:
        (torch.ones(1, device="cuda") + 1).item()
    except Exception as error:  # torch raises several unrelated kinds
        return _in_plain_words(str(error) or type(error).__name__)
    return None


def _in_plain_words(error: str) -> str:
    if "no kernel image" in error:
        major, minor = torch.cuda.get_device_capability()
        return f"this torch has no kernels for the card's compute capability, {major}.{minor}"
    if "too old" in error or "driver version is insufficient" in error:
        return f"the NVIDIA driver is too old for this torch, which needs CUDA {torch.version.cuda}"
    if "no NVIDIA driver" in error:
        return "there is no NVIDIA driver"
    if "No CUDA GPUs" in error:
        return "no card is visible"
    return error.strip().splitlines()[0].rstrip(".")


def _card_is_there() -> bool:
    """Usable or not. A torch without CUDA counts none, so the driver's files are asked too."""
    if torch.cuda.is_available() or torch.cuda.device_count():
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(glob.glob("/dev/nvidia[0-9]*"))


def best_device() -> torch.device:
    """The card if there is one that works, else the CPU."""
    if not _card_is_there():
        return CPU
    if problem := card_problem():
        _say_once(f"The GPU cannot be used: {problem}. Running on the CPU.")
        return CPU
    return required_card()


@cache
def _say_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def required_card() -> torch.device:
    """For a worker that was given a card, and so few CPUs that it would crawl without it."""
    if problem := card_problem():
        raise VistarayError(
            f"A worker on {platform.node()} was given a GPU that it cannot use: {problem}. "
            "Mend that node, or keep off the GPUs with --gpus-per-worker 0."
        )
    return torch.device("cuda", torch.cuda.current_device())


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def use_card_share(fraction: float) -> None:
    """Say what part of its card this process was given. `Features` keeps within it."""
    _card_memory.share = min(fraction, 1.0)


def free_card() -> None:
    """Give back the memory of every tensor that is no longer used, kept features included."""
    if torch.cuda.is_initialized():
        gc.collect()  # tensors in a cycle, such as a traceback's, are still held
        _card_memory.drop_unused()


def half_type(device: torch.device) -> torch.dtype:
    """For a frozen encoder. On a card, float16: with three more bits than bfloat16, its features
    are much closer to the CPU's. On a CPU, bfloat16 if it multiplies that natively."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def gpu_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Autocast, if that is a GPU and a half type."""
    enabled = device.type == "cuda" and dtype != torch.float32
    return torch.autocast(device.type, dtype, enabled=enabled)


def training_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast to bfloat16 on GPUs that have it. Unlike float16 it needs no loss scaling."""
    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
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
    if array.nbytes < OWN_STREAM_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    with torch.cuda.stream(_copier(device)):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    working = torch.cuda.current_stream(device)
    working.wait_stream(_copier(device))
    tensor.record_stream(working)
    return tensor


def fetch(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    """Copy from a GPU into pinned memory, which is quickest, with one wait for all the tensors."""
    copies = [tensor.to(CPU, non_blocking=True) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.synchronize(tensors[0].device)
    return [copy.numpy() for copy in copies]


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
    """Rows of a float16 array, often memory-mapped. A card keeps the whole array if all that it
    keeps then takes at most `room` of this process's share of its memory."""

    def __init__(self, array: np.ndarray, device: torch.device, room: float = 0.0) -> None:
        self.array = array
        self.device = device
        self.resident: torch.Tensor | None = None
        if device.type == "cuda" and room and array.size:
            self.resident = _card_memory.copy_for(self, array, device, room)

    def __getitem__(self, rows: np.ndarray) -> torch.Tensor:
        if self.resident is not None:
            return self.resident[send(rows, self.device)].float()
        return send(self.array[rows], self.device).float()
