"""Starting Ray on this machine or joining a cluster, and getting our own errors back out of it."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines.runtime import ray_private
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.runtime.process import (
    SWITCHES,
    environment,
    is_debugging,
    is_own_process,
    quiet_libraries,
    redirected,
)


@contextmanager
def ray_session(local: bool) -> Iterator[None]:
    """A private Ray if `local`; else the caller's session, or the cluster at RAY_ADDRESS."""
    import ray

    with ExitStack() as session:
        if local or not ray.is_initialized():
            with _quiet_start(session):
                session.enter_context(_started() if local else _joined())
        quiet_libraries()
        yield


@contextmanager
def _quiet_start(session: ExitStack) -> Iterator[None]:
    # Ray's native code announces this setting, and nothing turns that off. So stderr is shut for
    # a moment, which a caller's process with threads of its own would not want.
    if is_debugging() or not is_own_process():
        yield
        return
    session.enter_context(environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}))
    with open(os.devnull, "w") as nowhere, redirected(2, nowhere.fileno()):
        yield


def _logging_options() -> dict[str, Any]:
    level = logging.INFO if is_debugging() else logging.CRITICAL
    return {"logging_level": level, "log_to_driver": is_debugging()}


def _is_failure(error: BaseException) -> bool:
    """Wrong input and Ctrl-C leave nothing to look for in the logs."""
    return isinstance(error, Exception) and not isinstance(error, InputError)


@contextmanager
def _joined() -> Iterator[None]:
    import ray

    # Workers on other nodes inherit nothing from this process. A value in the job's own runtime
    # environment is in ours too, so overriding it changes nothing.
    switches = {name: os.environ.get(name, value) for name, value in SWITCHES.items()}
    with environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
        ray.init(runtime_env={"env_vars": switches}, **_logging_options())
    try:
        yield
    except BaseException as error:
        if _is_failure(error):
            note(f"Ray's logs are in {ray_private.logs_folder()}, on each node.")
        raise
    finally:
        ray.shutdown()


@contextmanager
def _started() -> Iterator[None]:
    import ray

    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if "lo" in psutil.net_if_addrs():
        loopback["GLOO_SOCKET_IFNAME"] = "lo"
    # Ray's socket paths must stay under 107 bytes, which a deep TMPDIR would break.
    folder = tempfile.mkdtemp(prefix="vr", dir="/tmp")
    keep_logs = is_debugging()
    with environment(loopback), ray_private.on_loopback(), ray_private.without_dashboard():
        try:
            ray_private.init_in(
                folder,
                address="local",
                num_cpus=min(_cores(), ray_private.cpus_allowed()),
                include_dashboard=False,
                **_logging_options(),
            )
            yield
        except BaseException as error:
            keep_logs = keep_logs or _is_failure(error)
            raise
        finally:
            started = _processes_of(folder)
            ray.shutdown()
            for process in started:  # workers outlive their raylet by some seconds
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(started, timeout=1)
            if keep_logs:
                note(f"Ray's logs are in {folder}/session_latest/logs.")
            else:
                shutil.rmtree(folder, ignore_errors=True)


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _processes_of(folder: str) -> list[psutil.Process]:
    """Ray's own processes name its folder. A caller's other children do not."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if folder in " ".join(child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


def root_cause(error: BaseException) -> BaseException:
    """The error of ours, or of the disk, that Ray has wrapped; else the error itself."""
    for inner in ray_private.wrapped_errors(error):
        found = root_cause(inner)
        if isinstance(found, VistarayError | OSError):
            return found
    return error


@contextmanager
def unwrapped_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (cause := root_cause(error)) is error:
            raise
        raise cause from None
