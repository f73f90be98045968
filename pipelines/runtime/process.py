"""Process-wide state, in two kinds of process.

One that is ours (the command, a Ray worker, a benchmark) calls `own_process`, and is tuned for
good. In a caller's, a job runs `as_guest`: it changes only what it must, for its own thread where
that can be done, and afterwards undoes its own changes and nobody else's.
"""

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
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from vistaray.pipelines.runtime.changes import Changes, set_variable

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
    # A reused actor fails its next trial if the last takes longer to unwind. The default is 2.
    "TUNE_FUNCTION_THREAD_TIMEOUT_S": "60",
}
NOISY_LOGGERS = (
    *("ray", "ray.data", "ray.train", "ray.tune", "mlflow", "alembic", "optuna"),
    *("transformers", "timm", "huggingface_hub", "matplotlib"),
)
# The numbers of two of glibc's `mallopt` parameters.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
FREED_BYTES_KEPT = 1 << 30  # more than a batch's activations
# Imports and tables make millions of objects that stay, and by default Python searches them for
# garbage after every 700: a quarter of a short command's time.
OBJECTS_BETWEEN_COLLECTIONS = 100_000

_owned = threading.Event()
_job_threads: list[int] = []  # one entry for each running job; they may nest, or run side by side
_job_threads_lock = threading.Lock()
_borrowed = ExitStack()  # entered by the first job to start, and closed by the last to end


def own_process() -> None:
    """Nothing here is undone, so code that a caller's process may run must not call it."""
    _owned.set()
    _set_switches()
    _collect_seldom()
    _keep_freed_memory()


def is_own_process() -> bool:
    return _owned.is_set()


def is_debugging() -> bool:
    return bool(os.environ.get("VISTARAY_DEBUG"))


def _set_switches() -> None:
    for name, value in SWITCHES.items():
        os.environ.setdefault(name, value)


def _collect_seldom() -> None:
    if 0 < gc.get_threshold()[0] < OBJECTS_BETWEEN_COLLECTIONS:  # 0 means never
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


def _keep_freed_memory() -> None:
    """Stop glibc from unmapping each freed tensor, whose pages would fault in again next batch."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, FREED_BYTES_KEPT)
        libc.mallopt(M_MMAP_MAX, 0)


@contextmanager
def as_guest() -> Iterator[None]:
    """Run a job in this thread."""
    thread = threading.get_ident()
    with _job_threads_lock:
        if not _job_threads:
            _borrowed.enter_context(Changes(_in_job, NOISY_LOGGERS))
            _borrowed.enter_context(_jobs_print_to_stderr())
        _job_threads.append(thread)
    try:
        with _signal_handlers_restored():
            _set_switches()
            _collect_seldom()
            quiet_libraries()
            yield
    finally:
        with _job_threads_lock:
            _job_threads.remove(thread)
            if not _job_threads:
                _borrowed.close()


def _in_job() -> bool:
    return threading.get_ident() in _job_threads


class _StdoutOfOthers:
    """Stands in for stdout, which is for results. What a job's libraries print goes to stderr."""

    def __init__(self, stdout: TextIO) -> None:
        self._stdout = stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr if _in_job() else self._stdout, name)


@contextmanager
def _jobs_print_to_stderr() -> Iterator[None]:
    stdout = sys.stdout
    stand_in: Any = _StdoutOfOthers(stdout)
    if stdout is not None:  # a program without a console has none
        sys.stdout = stand_in
    try:
        yield
    finally:
        if sys.stdout is stand_in:
            sys.stdout = stdout


@contextmanager
def _signal_handlers_restored() -> Iterator[None]:
    """Ray takes SIGTERM, and Tune SIGUSR1. Python lets only the main thread set a handler, so a job
    in that thread made every change, and a job in another made none."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = signal.valid_signals() if in_main_thread else set()
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            # None stands for a handler that was set outside Python, which cannot be set again.
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


class _InOurThreads(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return is_own_process() or _in_job()


class _AnyWarningOfOurs(Warning, metaclass=_InOurThreads):
    """Filters serve all threads, and match by `issubclass`. One for this category matches every
    warning in a thread of ours, and none in a caller's other threads."""


def quiet_libraries() -> None:
    """Silence the libraries' loggers and warnings, in a job or a process of our own. Many reset
    theirs on import, so call this after one."""
    if is_debugging() or not (is_own_process() or _in_job()):
        return
    warnings.simplefilter("ignore", _AnyWarningOfOurs)
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a block. Afterwards each has its old value, unless it was set again."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in values.items():
            if os.environ.get(name) == value:
                set_variable(name, before[name])


@contextmanager
def redirected(descriptor: int, to: int) -> Iterator[None]:
    """Redirect a file descriptor, which catches native code and child processes too. It catches
    every thread as well, so it is for a process of our own."""
    sys.stdout.flush()
    saved = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, descriptor)
        os.close(saved)


def joins_cluster() -> bool:
    """Whether Ray is there already: the caller's session, or a cluster named by RAY_ADDRESS."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return True
    return has_ray_address()


def has_ray_address() -> bool:
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")
