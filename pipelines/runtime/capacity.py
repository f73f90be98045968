"""What a Ray cluster has or can start, and each worker's share of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from vistaray.models.errors import InputError

if TYPE_CHECKING:
    import torch

MOST_THREADS = 8  # these models gain nothing from more
LEAST_CPUS = 0.5  # two workers can take turns on one core
# `ray up` leaves the cluster's file here on the head. Ray has no call that gives its node types.
CLUSTER_FILE = "~/ray_bootstrap_config.yaml"


@dataclass(frozen=True)
class Compute:
    """The user's choices on what a command runs on. None is a choice that they left to us."""

    workers: int | None = None
    runs: int | None = None  # side by side
    gpus_per_worker: float | None = None
    cluster_cpus: int | None = None
    cluster_gpus: int | None = None

    def __post_init__(self) -> None:
        gpus = self.gpus_per_worker or 0
        if self.workers_per_run < 1 or not 0 <= gpus <= 1:
            raise InputError("--workers must be 1 or more, and --gpus-per-worker from 0 to 1.")
        if self.workers_per_run > 1 and 0 < gpus < 1:
            raise InputError("Workers of one run cannot share a GPU. Use --gpus-per-worker 1.")
        if min(self.cluster_cpus or 0, self.cluster_gpus or 0) < 0:
            raise InputError("--cluster-cpus and --cluster-gpus must be 0 or more.")

    @property
    def workers_per_run(self) -> int:
        return 1 if self.workers is None else self.workers

    @property
    def allows_gpus(self) -> bool:
        return self.gpus_per_worker != 0

    def device(self) -> "torch.device":
        """For the work that the driver does itself."""
        from vistaray.models.devices import CPU, best_device

        return best_device() if self.allows_gpus else CPU

    def implied(self) -> "Node":
        """The least that the cluster must be able to start, if these options make sense."""
        if self in (Compute(), Compute(gpus_per_worker=0)):
            return Node(0, 0)
        workers = self.workers_per_run * (self.runs or 1)
        gpus = self.cluster_gpus
        if gpus is None:
            gpus = math.ceil(workers * (self.gpus_per_worker or 0))
        return Node(self.cluster_cpus or max(workers, gpus), gpus)


@dataclass(frozen=True)
class Node:
    """A machine's resources, or those of several together."""

    cpus: int
    gpus: int

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> "Node":
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))

    @classmethod
    def total(cls, nodes: Sequence["Node"]) -> "Node":
        return cls(sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))


@dataclass(frozen=True)
class Share:
    """What one worker holds."""

    cpus: float
    gpus: float

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    @property
    def resources(self) -> dict[str, float]:
        """As Ray writes them."""
        return {kind: held for kind, held in (("CPU", self.cpus), ("GPU", self.gpus)) if held}


@dataclass(frozen=True)
class Capacity:
    """What a job may use, once the autoscaler has started every node."""

    cpus: int
    gpus: int
    node_cpus: int  # of the smallest node that has any
    machines: int
    limited: bool  # whether the cluster is known to grow no further than this

    def share(self, workers: int, gpus_per_worker: float | None, runs: int = 1) -> Share:
        """Resources for each worker of `runs` runs side by side. By default, a GPU if there is
        one."""
        gpus = float(self.gpus > 0) if gpus_per_worker is None else gpus_per_worker
        cpus: float = min(self.cpus // (workers * runs), self.node_cpus, MOST_THREADS)
        if gpus:
            cpus = min(cpus, 1)
        cpus = cpus or LEAST_CPUS
        for kind, asked, there in (("GPU", gpus, self.gpus), ("CPU", cpus, self.cpus)):
            if self.limited and asked * workers > there:
                raise InputError(
                    f"{workers} worker(s) need {asked * workers:g} {kind}(s), of {there} here. "
                    "Lower --workers or --gpus-per-worker."
                )
        return Share(cpus, gpus)


def startable_nodes() -> list[Node]:
    """Every node that the autoscaler of a `ray up` cluster may have at once, the head too.
    Empty on any other cluster."""
    path = Path(CLUSTER_FILE).expanduser()
    config: dict[str, Any] = (yaml.safe_load(path.read_bytes()) or {}) if path.exists() else {}
    head: list[Node] = []
    workers: list[Node] = []
    for name, kind in config.get("available_node_types", {}).items():
        node = Node.of(kind.get("resources", {}))
        if name == config.get("head_node_type"):
            head = [node]
        workers += [node] * kind.get("max_workers", 0)
    if not workers:
        return []
    workers.sort(key=lambda node: (node.gpus, node.cpus), reverse=True)
    return head + workers[: config.get("max_workers")]


def capacity_of(
    running: Sequence[Node], startable: Sequence[Node], compute: Compute, fixed: bool
) -> Capacity:
    """`fixed` says that no node will ever join."""
    if not compute.allows_gpus and any(node.cpus and not node.gpus for node in startable):
        startable = [node for node in startable if not node.gpus]  # never rent a card for its CPUs
    up_now = Node.total(running)
    totals = [up_now, Node.total(startable)]
    if not (fixed or startable):
        totals.append(compute.implied())
    cpus = max(total.cpus for total in totals)
    gpus = max(total.gpus for total in totals) if compute.allows_gpus else 0
    if not cpus:
        raise InputError(
            "This cluster has no worker, and nothing says what its autoscaler can start. Give the "
            "totals that it can grow to, such as --cluster-cpus 64 --cluster-gpus 4."
        )
    sizes = [node.cpus for node in (*running, *startable) if node.cpus]
    machines = max(len(running), len(startable))
    if cpus > up_now.cpus or gpus > up_now.gpus:
        machines = max(machines, len(running) + 1)
    return Capacity(
        # On a cluster that could give more, these two options are also a job's limits.
        cpus=min(cpus, compute.cluster_cpus or cpus),
        gpus=gpus if compute.cluster_gpus is None else min(gpus, compute.cluster_gpus),
        node_cpus=min(sizes, default=1),
        machines=machines,
        limited=fixed or bool(startable) or compute.cluster_cpus is not None,
    )
