"""Getting a Ray session, and our own errors back out of it."""

import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines.runtime.capacity import Capacity, current_capacity
from vistaray.pipelines.runtime.process import (
    environment,
    joins_cluster,
    quiet_libraries,
    redirected,
)


@contextmanager
def _local_ray(log_level: int) -> Iterator[None]:
    import ray
    from ray._private import ray_constants, services

    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if "lo" in psutil.net_if_addrs():
        loopback["GLOO_SOCKET_IFNAME"] = "lo"
    mark = {"VISTARAY_SESSION": uuid.uuid4().hex}
    # Ray's socket paths must stay under 107 bytes, which a deep TMPDIR would break.
    with (
        tempfile.TemporaryDirectory(prefix="vr", dir="/tmp", ignore_cleanup_errors=True) as scratch,
        environment(loopback | mark),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        try:
            # Even when told to serve nothing, Ray's dashboard process asks the cloud metadata
            # addresses, and no setting stops it. So it is not started.
            with patch.object(services, "start_api_server", return_value=("", None)):
                ray.init(
                    "local",
                    num_cpus=min(len(_cores()), int(ray._private.utils.get_num_cpus())),
                    include_dashboard=False,
                    logging_level=log_level,
                    log_to_driver=log_level < logging.ERROR,
                    _temp_dir=None if log_level < logging.ERROR else scratch,
                )
            yield
        finally:
            started = [child for child in psutil.Process().children(True) if _has(child, mark)]
            ray.shutdown()
            for process in started:  # workers outlive their raylet by some seconds
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(started, timeout=1)


def _cores() -> list[int]:
    process = psutil.Process()
    return (
        process.cpu_affinity()
        if hasattr(process, "cpu_affinity")
        else [*range(os.cpu_count() or 1)]
    )


def _has(process: psutil.Process, variables: Mapping[str, str]) -> bool:
    try:
        return variables.items() <= process.environ().items() or process.name().startswith("ray::")
    except psutil.Error:
        return False


class Cluster(ExitStack):
    """Ray, started on first need: the caller's session, the cluster that RAY_ADDRESS names, or a
    private one on this machine, which ends with the block."""

    def __init__(self, store: str | None = None) -> None:
        """`store` is a folder that every node will need to see."""
        super().__init__()
        self.store = store
        self.capacity: Capacity | None = None

    def start(self) -> Capacity:
        if self.capacity is None:
            import ray

            local, here = not joins_cluster(), os.getcwd()
            level = logging.INFO if os.environ.get("VISTARAY_DEBUG") else logging.CRITICAL
            with ExitStack() as starting:
                if level == logging.CRITICAL:
                    self.enter_context(environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}))
                    # Ray's native code announces that setting, and nothing turns that off.
                    nowhere = starting.enter_context(open(os.devnull, "w")).fileno()
                    starting.enter_context(redirected(2, nowhere))
                if local:
                    self.enter_context(_local_ray(level))
                elif not ray.is_initialized():
                    ray.init(logging_level=level, log_to_driver=level == logging.INFO)
                    self.callback(ray.shutdown)
            quiet_libraries()
            self.capacity = current_capacity(local)
            if self.capacity.machines > 1:
                # Nodes that share a disk each unpack a job's upload again, which deletes the folder
                # that this process stands in. Have them do it now, and step back into it.
                self.on_every_node(lambda: None)
                os.chdir(here)
            if self.capacity.machines > 1 and self.store and "://" not in self.store:
                self._require_shared(self.store)
        return self.capacity

    def on_every_node(self, work: Callable[..., Any], *args: Any) -> list[Any]:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        task = ray.remote(num_cpus=0, max_retries=0)(work)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        calls = [task.options(scheduling_strategy=OnNode(n, False)).remote(*args) for n in nodes]
        return ray.get(calls, timeout=300)

    def _require_shared(self, store: str) -> None:
        probe = Path(store, f".{uuid.uuid4().hex}.partial")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
        try:
            self.require_visible(str(probe), f"--storage {store}")
        finally:
            probe.unlink()

    def require_visible(self, path: str, what: str) -> None:
        """Refuse a local file that other nodes would not find."""
        if self.start().machines == 1 or "://" in path or not os.path.isfile(path):
            return
        seen = self.on_every_node(os.path.isfile, path)
        # While the head is alone, only a mounted file system can be expected on nodes yet to come.
        if not all(seen) or (len(seen) == 1 and not _on_network_mount(path)):
            raise InputError(
                f"{what} is on this node only, and the cluster's other nodes cannot see it. "
                "Use an s3:// address, or a folder mounted on every node."
            )


def _on_network_mount(path: str) -> bool:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if Path(path).is_relative_to(m.mountpoint)
    ]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    return kind.startswith(("nfs", "lustre", "fuse", "ceph", "cifs", "smb", "gpfs", "beegfs"))


def root_cause(error: BaseException) -> BaseException:
    """The error of ours, or of the disk, that Ray has wrapped; else the error itself."""
    inner = [*getattr(error, "worker_failures", {}).values(), getattr(error, "cause", None)]
    inner += [getattr(error, "_base_exc", None), error.__cause__]
    for candidate in inner:
        if candidate and isinstance(found := root_cause(candidate), VistarayError | OSError):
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
