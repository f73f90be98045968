"""The Ray that a command works on: what it offers, and what its nodes can see."""

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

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
from vistaray.pipelines.runtime.process import has_ray_address, joins_cluster
from vistaray.pipelines.runtime.session import ray_session

NODE_ANSWER_SECONDS = 300  # a node that has just joined must first fetch the job's code

T = TypeVar("T")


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
        self._asked: tuple[Sequence[Share], Sequence[Share]] = [], []  # the last request
        self.shared_files: dict[str, str] = {}  # what every node must see, and its name in errors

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
        alone = len(nodes) == 1 and nodes[0].cpus > 0 and not has_ray_address()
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
        shares = scaling.covering(wanted, self.later)
        if not self.local and (shares, least) != self._asked:
            self._asked = shares, least
            scaling.grow(shares, least)
            self._check_shared_files()

    def on_every_node(self, work: Callable[..., T], *args: object) -> list[T]:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        task = ray.remote(num_cpus=0, max_retries=0)(work)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        calls = [task.options(scheduling_strategy=OnNode(n, False)).remote(*args) for n in nodes]
        return ray.get(calls, timeout=NODE_ANSWER_SECONDS)

    def require_visible(self, path: str, what: str) -> None:
        """Refuse a local file that the other nodes do not find, now or once more have joined."""
        if self.start().machines > 1 and "://" not in path and os.path.isfile(path):
            self.shared_files[path] = what
            self._check_shared_files()

    def _check_shared_files(self) -> None:
        for path, what in self.shared_files.items():
            if not all(self.on_every_node(os.path.isfile, path)):
                raise InputError(
                    f"{what} is on this node only, and the cluster's other nodes cannot see it. "
                    "Use an s3:// address, or a folder mounted on every node."
                )

    def _require_shared_store(self) -> None:
        if self.store and "://" not in self.store:
            probe = Path(self.store, f".{uuid.uuid4().hex}.partial")
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
            self.callback(probe.unlink, missing_ok=True)
            self.require_visible(str(probe), f"--storage {self.store}")
