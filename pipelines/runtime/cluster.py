"""The Ray that a command works on: what it offers, and what its nodes can see."""

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from vistaray.models.errors import InputError
from vistaray.pipelines.runtime import scaling
from vistaray.pipelines.runtime.capacity import (
    Capacity,
    Compute,
    Share,
    capacity_of,
    startable_nodes,
)
from vistaray.pipelines.runtime.console import Stopwatch, note
from vistaray.pipelines.runtime.process import joins_cluster
from vistaray.pipelines.runtime.session import ray_session

NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "fuse", "ceph", "cifs", "smb", "gpfs", "beegfs")


class Cluster(ExitStack):
    """Ray, started on first need: the caller's session, the cluster that RAY_ADDRESS names, or a
    private one on this machine, which ends with the block."""

    def __init__(
        self,
        store: str | None = None,
        compute: Compute | None = None,
        watch: Stopwatch | None = None,
    ) -> None:
        """`store` is a folder that every node will need to see. `watch` learns what ran where."""
        super().__init__()
        self.store = store
        self.compute = compute or Compute()
        self.watch = watch or Stopwatch()
        self.started = False
        self.private = False  # we started it, so it is this machine and no node will join
        self.local = False  # it is this machine, and was not reached through RAY_ADDRESS
        self.later: list[Share] = []  # what a later stage will need, to ask for with the first

    def start(self) -> Capacity:
        """What the job may use, as far as that is known by now."""
        if not self.started:
            self._start()
        startable = [] if self.private else startable_nodes()
        return capacity_of(scaling.running_nodes(), startable, self.compute, self.local)

    def _start(self) -> None:
        here = os.getcwd()
        self.private = not joins_cluster()
        self.enter_context(ray_session(self.private))
        self.started = True
        nodes = scaling.running_nodes()
        addressed = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
        alone = len(nodes) == 1 and nodes[0].cpus > 0 and not addressed
        self.local = self.private or (alone and not startable_nodes())
        if self.local and self.start().gpus:
            self._check_card()
        capacity = self.start()
        place = "this machine, with" if self.local else "a cluster, with up to"
        note(f"Running on {place} {capacity.cpus} CPU(s) and {capacity.gpus} GPU(s).")
        if capacity.machines > 1:
            # Nodes that share a disk each unpack a job's upload again, which deletes the folder
            # that this process stands in. Have them do it now, and step back into it.
            self.on_every_node(lambda: None)
            os.chdir(here)
            self._require_shared_store()

    def _check_card(self) -> None:
        """Ray counts a card that torch cannot use."""
        from vistaray.models.devices import card_problem

        problem = card_problem()
        if problem and self.compute.gpus_per_worker:
            raise InputError(f"--gpus-per-worker asks for a GPU, but {problem}.")
        if problem:
            note(f"This machine's GPU cannot be used: {problem}. Using its CPUs.")
            self.compute = replace(self.compute, gpus_per_worker=0)

    def grow(self, wanted: Sequence[Share], least: Sequence[Share]) -> None:
        """Have nodes started for this stage and the later ones, and wait for `least`."""
        self.start()
        if not self.local:
            scaling.grow(scaling.covering(wanted, self.later), least)

    def on_every_node(self, work: Callable[..., Any], *args: Any) -> list[Any]:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        task = ray.remote(num_cpus=0, max_retries=0)(work)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        calls = [task.options(scheduling_strategy=OnNode(n, False)).remote(*args) for n in nodes]
        return ray.get(calls, timeout=300)

    def _require_shared_store(self) -> None:
        store = self.store
        if not store or "://" in store:
            return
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
    return kind.startswith(NETWORK_FILE_SYSTEMS)
