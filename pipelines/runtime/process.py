"""Process-wide state: the switches that keep libraries local and quiet, and putting them back."""

import ctypes
import gc
import logging
import os
import platform
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout

# Defaults for the driver and every worker. A value that the user has set wins.
SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "4",  # about half a minute, where the default is four
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # With the default, a thread that waits for a core which another process holds spins for
    # milliseconds at every operation, and training slows fifty times over.
    "GOMP_SPINCOUNT": "2000",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process that only we could listen to
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
NOISY_LOGGERS = (
    *("ray", "ray.data", "ray.train", "ray.tune", "mlflow", "alembic", "optuna"),
    *("transformers", "timm", "huggingface_hub", "matplotlib"),
)
# The numbers of two of glibc's `mallopt` parameters.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
FREED_BYTES_KEPT = 1 << 30  # more than a batch's activations


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a block. Afterwards the environment is as it was, whoever changed it."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in before.items() if os.environ.get(k) != v})


def collect_seldom() -> None:
    """Imports and tables make millions of lasting objects, and by default Python keeps searching
    them all for garbage: a quarter of a short command's time."""
    gc.set_threshold(100_000)


def own_process() -> None:
    """Tune a process that is ours from start to end: the command, a Ray worker or a benchmark.
    Nothing here is undone, so code that a caller's process may run must not call it."""
    for name, value in SWITCHES.items():
        os.environ.setdefault(name, value)
    collect_seldom()
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """Stop glibc from unmapping each freed tensor, whose pages would fault in again next batch."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, FREED_BYTES_KEPT)
        libc.mallopt(M_MMAP_MAX, 0)


def quiet_libraries() -> None:
    """Silence the libraries' loggers and warnings. Many reset theirs on import, so call this after
    one."""
    if not os.environ.get("VISTARAY_DEBUG"):
        warnings.simplefilter("ignore")
        for name in NOISY_LOGGERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)


@contextmanager
def redirected(descriptor: int, to: int) -> Iterator[None]:
    """Redirect a file descriptor, which catches native code and child processes too."""
    sys.stdout.flush()
    saved = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, descriptor)
        os.close(saved)


class _Guests(ExitStack):
    """Jobs may nest, or run in several threads. The first one in saves the state, and the last one
    out puts it back."""

    lock, count = threading.Lock(), 0


_guests = _Guests()


@contextmanager
def as_guest() -> Iterator[None]:
    """Run a job, then give the caller back their environment, logging, stdout and signals."""
    with _guests.lock:
        if not _guests.count:
            _guests.enter_context(_borrowed_process())
        _guests.count += 1
    try:
        yield
    finally:
        with _guests.lock:
            _guests.count -= 1
            if not _guests.count:
                _guests.close()


@contextmanager
def _borrowed_process() -> Iterator[None]:
    names = ("", *NOISY_LOGGERS, *logging.root.manager.loggerDict)
    loggers = [logging.getLogger(name) for name in names]
    saved = [(log.level, list(log.handlers), log.propagate, log.disabled) for log in loggers]
    torch = sys.modules.get("torch")
    generator = torch and torch.get_rng_state()  # building a network draws from it
    signals = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    unset = {name: value for name, value in SWITCHES.items() if name not in os.environ}
    thresholds = gc.get_threshold()
    try:
        collect_seldom()
        with environment(unset), warnings.catch_warnings(), redirect_stdout(sys.stderr):
            quiet_libraries()
            yield
    finally:
        for log, (level, *rest) in zip(loggers, saved, strict=True):
            log.handlers, log.propagate, log.disabled = rest  # type: ignore[assignment]
            if log.level != level:
                log.setLevel(level)
        gc.set_threshold(*thresholds)
        if torch:
            torch.set_rng_state(generator)
        for number, handler in signals.items():
            if threading.current_thread() is threading.main_thread() and handler is not None:
                signal.signal(number, handler)


def joins_cluster() -> bool:
    """Whether Ray is there already: the caller's session, or a cluster named by RAY_ADDRESS."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized()) or os.environ.get("RAY_ADDRESS", "") not in (
        "",
        "local",
    )
