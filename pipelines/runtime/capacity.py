"""What a Ray cluster can offer, and each worker's share of it."""

from dataclasses import dataclass

from vistaray.models.errors import InputError
from vistaray.pipelines.runtime.console import note

MOST_THREADS = 8  # these models gain nothing from more


@dataclass(frozen=True)
class Share:
    """What one worker holds."""

    cpus: float
    gpus: float

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))


@dataclass(frozen=True)
class Capacity:
    """What the cluster has, or can have once its autoscaler has started every node."""

    cpus: int
    gpus: int
    node_cpus: int  # of the smallest node that has any
    fixed: bool  # no node will ever join
    machines: int

    def share(self, workers: int, gpus_per_worker: float | None, runs: int = 1) -> Share:
        """Resources for each worker of `runs` runs side by side. By default, a GPU if there is
        one."""
        gpus = float(self.gpus > 0) if gpus_per_worker is None else gpus_per_worker
        if workers < 1 or not 0 <= gpus <= 1:
            raise InputError("--workers must be 1 or more, and --gpus-per-worker from 0 to 1.")
        if workers > 1 and 0 < gpus < 1:
            raise InputError("Workers of one run cannot share a GPU. Use --gpus-per-worker 1.")
        cpus: float = min(self.cpus // (workers * runs), self.node_cpus, MOST_THREADS)
        if gpus:
            cpus = min(cpus, 1)
        cpus = cpus or 0.5  # two workers can take turns on one core
        for kind, asked, there in (("GPU", gpus, self.gpus), ("CPU", cpus, self.cpus)):
            if asked * workers > there:
                shortage = f"{workers} worker(s) need {asked * workers:g} {kind}(s), of {there}"
                if self.fixed:
                    raise InputError(f"{shortage} here. Lower --workers or --gpus-per-worker.")
                note(f"{shortage} in the cluster. Waiting for more nodes to join.")
        return Share(cpus, gpus)


def current_capacity(local: bool) -> Capacity:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # Ray Data and Ray Train read the autoscaler's limits the same way; there is no public call.
    config = ray._private.state.state.get_cluster_config()
    groups = [
        (dict(group.resources), 1000 if group.max_count < 0 else group.max_count)
        for group in (config.node_group_configs if config else [])
    ]
    cpus, gpus = (
        int(max(sum(n.get(kind, 0) for n in nodes), sum(g.get(kind, 0) * n for g, n in groups)))
        for kind in ("CPU", "GPU")
    )
    sizes = [node.get("CPU", 0) for node in (*nodes, *(group for group, most in groups if most))]
    machines = max(len(nodes), sum(most for _, most in groups))
    return Capacity(cpus, gpus, int(min(filter(None, sizes), default=1)), local, machines)
