"""Making torch find the pretend card: within a block, or wherever Ray has handed out a GPU."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tests.pretend_cuda import gradients, libraries
from tests.pretend_cuda.state import L4_CAPABILITY, L4_MEMORY, NAME, card
from tests.pretend_cuda.tensors import CardMode, CardTensor

_this_thread = threading.local()


@contextmanager
def pretend_card(capability=L4_CAPABILITY, memory=L4_MEMORY):
    """For this thread, and those that start within the block. Yields the `Card` with its counts."""
    _patch_torch()
    gc.collect()  # or an earlier test's tensors would count
    card.capability = capability
    card.memory = memory
    card.reset_counts()
    before = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    try:
        with _card_in_this_thread():
            yield card
    finally:
        os.environ["CUDA_VISIBLE_DEVICES"] = before


def in_own_process(test):
    """Run a test in a second process, which all such tests share. Its arguments must pickle."""

    @wraps(test)
    def forwarded(**arguments):
        _second_process().submit(_call, test.__module__, test.__name__, arguments).result()

    return forwarded


@cache
def _second_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(module, name, arguments):
    faulthandler.enable()
    torch.set_num_threads(1)  # the tensors are tiny
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def plug_in():
    """For the rest of the process, there is a card whenever CUDA_VISIBLE_DEVICES names one."""
    _patch_torch()
    if capability := os.environ.get("PRETEND_CUDA_CAPABILITY"):
        card.capability = tuple(map(int, capability.split(".")))


def _is_visible():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1")


def _find_card():
    """Whether there is a card. A thread that finds one is set up to use it from then on."""
    if not _is_visible():
        return False
    # Leaving inference mode would undo half of the setting up.
    if not (getattr(_this_thread, "has_card", False) or torch.is_inference_mode_enabled()):
        _set_up_thread().__enter__()
    return True


def _set_up_thread():
    """Returns the mode for the thread to enter."""
    _this_thread.has_card = True
    # torch.tensor(..., device=) then builds on the host and copies, which the mode can see.
    torch._C._set_only_lift_cpu_tensors(True)
    return CardMode()


@contextmanager
def _card_in_this_thread():
    try:
        with _set_up_thread():
            yield
    finally:
        _this_thread.has_card = False


def _initialise():
    if not _find_card():
        raise RuntimeError("No CUDA GPUs are available")


def _current_device():
    _initialise()
    return 0


def _pin_memory(tensor):
    _initialise()
    pinned = tensor.clone()
    card.pinned.add(pinned.untyped_storage())
    return pinned


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        card.wait("synchronize")


@cache
def _patch_torch():
    _patch_cuda_module()
    _patch_threads()
    _patch_backward()
    _patch_process_groups()
    torch.Tensor.pin_memory = _pin_memory
    F.scaled_dot_product_attention = libraries.attention
    torch._VF.gru = libraries.gru
    torch.backends.cudnn.enabled = False  # its handles need a driver
    torch.accelerator.current_accelerator = lambda *_, **__: None
    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # Optimisers update all weights in a few kernels only for the types that they know.
    optimizer._foreach_supported_types.append(CardTensor)
    _foreach_utils._foreach_supported_types.append(CardTensor)


def _patch_cuda_module():
    vars(torch.cuda).update(
        _lazy_init=_initialise,
        is_available=_find_card,
        is_initialized=_is_visible,
        device_count=lambda: int(_find_card()),
        current_device=_current_device,
        set_device=lambda device: _initialise(),
        device=lambda device: nullcontext(),
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: card.capability,
        get_device_properties=lambda device=None: SimpleNamespace(total_memory=card.memory),
        is_bf16_supported=lambda including_emulation=True: (
            including_emulation or card.capability >= (8, 0)
        ),
        mem_get_info=lambda device=None: (card.memory - card.used, card.memory),
        empty_cache=lambda: None,
        synchronize=lambda device=None: card.wait("synchronize"),
        set_sync_debug_mode=lambda mode: None,
        Stream=_Stream,
        current_stream=_Stream,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
        # The CPU computes the numbers, so its generator is the card's.
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=lambda seed: None,
    )


def _patch_threads():
    """New threads have the card from the start. Ray starts some before torch is imported, and
    they get it from their first call that concerns the card, or before inference mode."""
    run = threading.Thread._bootstrap_inner
    enter_inference_mode = torch.inference_mode.__enter__

    def run_with_card(thread):
        with _card_in_this_thread() if _is_visible() else nullcontext():
            run(thread)

    def enter_with_card(mode):
        _find_card()
        return enter_inference_mode(mode)

    threading.Thread._bootstrap_inner = run_with_card
    torch.inference_mode.__enter__ = enter_with_card


def _patch_backward():
    engine = torch.Tensor.backward

    def backward(tensor, *args, **kwargs):
        if tensor.is_cuda:
            return gradients.backward(tensor, *args, **kwargs)
        return engine(tensor, *args, **kwargs)

    torch.Tensor.backward = backward


def _patch_process_groups():
    """Ray Train opens an NCCL group even for one worker."""
    open_group = dist.init_process_group

    def open_with_gloo(backend=None, *args, device_id=None, **kwargs):
        return open_group("gloo", *args, **kwargs)

    dist.init_process_group = open_with_gloo
