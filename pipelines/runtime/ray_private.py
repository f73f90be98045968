"""Every name of Ray's that we use and that Ray does not promise to keep.

Each function says why no public call will do. `tests/jobs/test_ray_private.py` tests each, and
`pyproject.toml` holds Ray to the version that they were tested on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

# Ray Data's default way of scaling asks for one node more than it is using, whatever its limits,
# and will start a GPU node for its CPUs. With this in the environment it keeps to the limits.
DATA_SCALES_WITHIN_LIMITS = {"RAY_DATA_CLUSTER_AUTOSCALER": "V2"}
Bundles = list[dict[str, float]]  # Ray's word for sets of resources, each on one node


@contextmanager
def on_loopback() -> Iterator[None]:
    """For a `ray.init` inside this block. Ray reads its variable for this when it is imported,
    which the caller may have done."""
    from ray._private import ray_constants

    with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Likewise. Even when told to serve nothing, the dashboard's process asks the cloud metadata
    addresses, and no setting stops it."""
    from ray._private import services

    with patch.object(services, "start_api_server", return_value=("", None)):
        yield


def init_in(folder: str, **options: Any) -> None:
    """`ray.init`, with its logs and sockets in `folder`."""
    import ray

    ray.init(_temp_dir=folder, **options)


def cpus_allowed() -> int:
    """This machine's CPUs, or fewer if its container has a limit."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus())


def logs_folder() -> str:
    """Where this node keeps the logs of the session that we are in."""
    from ray._private import worker

    return worker.global_worker.node.get_logs_dir_path()


class NodeRequest:
    """A request to the autoscaler, which lapses by itself if this process is killed.

    The public `request_resources` holds one request for the whole cluster, and Ray Data and Ray
    Train overwrite it every 20 seconds. This goes through the actor that merges theirs.
    """

    LAPSES_SECONDS = 60

    def __init__(self, name: str) -> None:
        from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator

        self.name = name
        self.coordinator = get_or_create_autoscaling_coordinator()

    def send(self, bundles: Bundles) -> None:
        import ray

        ray.get(self.coordinator.request_resources.remote(self.name, bundles, self.LAPSES_SECONDS))

    def withdraw(self) -> None:
        """Also has Ray Data count the nodes again, which it would not do for some seconds."""
        import ray

        self.coordinator.cancel_request.remote(self.name)
        ray.get(self.coordinator.get_reserved_resources.remote(self.name, recompute=True))


def trainer_class(sets_up_torch: bool) -> Any:
    """Ray Train's trainer, without the helper that frees the workers of a killed run.

    That helper needs Ray's dashboard, and stalls every run's end for 12 s without one.
    `remove_reservation` does its job.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    base: Any = TorchTrainer if sets_up_torch else DataParallelTrainer

    class Trainer(base):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]

    return Trainer


def remove_reservation(group_id: str) -> None:
    """Remove a placement group by its id. The public call finds one only by a name."""
    import ray
    from ray.util.placement_group import PlacementGroup

    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))


def wrapped_errors(error: BaseException) -> list[BaseException]:
    """The errors that Ray Core, Data or Train has wrapped in this one."""
    inner = [*getattr(error, "worker_failures", {}).values()]
    inner += [getattr(error, name, None) for name in ("cause", "_base_exc", "__cause__")]
    return [found for found in inner if found]
