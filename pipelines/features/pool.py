"""Running an encoder or a model over chunks of work: here, or in a pool of Ray Data actors."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch

from vistaray.models.devices import CPU, device_name, free_card, required_card
from vistaray.models.errors import VistarayError
from vistaray.pipelines.runtime import ray_private
from vistaray.pipelines.runtime.capacity import Capacity, Node, Share
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.process import environment, own_process, quiet_libraries
from vistaray.pipelines.runtime.session import unwrapped_errors

if TYPE_CHECKING:
    from ray.data import ActorPoolStrategy

Step = Callable[[pa.Table], pa.Table]
Factory = Callable[[torch.device], Step]
RETRIES = 3
# A card encodes about as many photos as this many cores fetch and decode.
FEEDING_CPUS_PER_GPU = 32
ONE_CPU = Share(cpus=1, gpus=0)
ONE_GPU = Share(cpus=0, gpus=1)
SIGNATURE = "__actor__"  # a column that says which actor did a chunk


class _Actor:
    def __init__(self, boxed: list[Any], on_gpu: bool) -> None:
        """`boxed` holds a reference to the factory. In a list, Ray passes that on unopened."""
        import ray

        own_process()
        torch.set_num_threads(1)  # an actor a core beats one actor on all of them
        # Ray would restart an actor that fails here, and then report only that it died.
        self.error: VistarayError | None = None
        try:
            device = required_card() if on_gpu else CPU
            self.step = ray.get(boxed[0])(device)
        except VistarayError as error:
            self.error = error
            return
        context = ray.get_runtime_context()
        names = context.get_actor_id(), context.get_node_id(), device_name(device)
        self.signature = json.dumps(names)

    def __call__(self, chunk: pa.Table) -> pa.Table:
        if self.error:
            raise self.error
        done = self.step(chunk)
        return done.append_column(SIGNATURE, pa.repeat(self.signature, len(done)))


def run_here(
    cluster: Cluster, chunks: Sequence[pa.Table], factory: Factory, feed: Step | None = None
) -> Iterator[pa.Table]:
    """In the driver, with no Ray."""
    device = cluster.compute.device()
    cluster.watch.ran_on(cluster.watch.current, 1, device_name(device))
    step = factory(device)
    for chunk in chunks:
        yield step(feed(chunk) if feed else chunk)
    del step
    free_card()  # for the workers that come next


def run_on_ray(
    cluster: Cluster,
    chunks: Sequence[pa.Table],
    factory: Factory,
    feed: Step | None = None,
    ordered: bool = False,
    overlapped: bool = False,
) -> Iterator[pa.Table]:
    """`factory(device)` makes each actor's step. `feed` prepares a chunk on a CPU: in tasks of its
    own where the actors hold GPUs, so that cheap nodes can keep them busy, else in the actor.
    If `overlapped`, two threads on each GPU call the step, so one can write while one encodes."""
    wanted = ask_for_nodes(cluster, len(chunks), fed=feed is not None)
    capacity = cluster.start()
    on_gpu = capacity.gpus > 0
    import ray
    import ray.data

    quiet_libraries()
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = ordered
    if capacity.limited and not cluster.local:
        limits = ray.data.ExecutionResources.for_limits(cpu=max(wanted.cpus, 1), gpu=wanted.gpus)
        context.execution_options.resource_limits = limits
    scaling = environment({} if cluster.local else ray_private.DATA_SCALES_WITHIN_LIMITS)
    with ray.data.DataContext.current(context), scaling, unwrapped_errors():
        # `from_arrow` would first wait for a CPU task for each chunk.
        dataset: Any = ray.data.from_blocks(list(chunks))
        whole = {"batch_size": len(chunks[0]), "batch_format": "pyarrow"}
        if feed and on_gpu:
            dataset = dataset.map_batches(lambda chunk: feed(chunk), max_retries=RETRIES, **whole)
        elif feed:
            factory = _fused(feed, factory)
        threads = 2 if overlapped and on_gpu else 1
        pool = _pool(cluster, capacity, len(chunks), threads)
        dataset = dataset.map_batches(
            _Actor,
            fn_constructor_args=([ray.put(factory)], on_gpu),
            compute=pool,
            num_cpus=0 if on_gpu else 1,
            num_gpus=1 if on_gpu else 0,
            max_restarts=RETRIES,
            max_task_retries=RETRIES,
            **whole,
        )
        actors = set()
        nodes = set()
        for done in dataset.iter_batches(
            prefetch_batches=0, batch_size=None, batch_format="pyarrow"
        ):
            actor, node, device = json.loads(done[SIGNATURE][0].as_py())
            actors.add(actor)
            nodes.add(node)
            at_once = int(min(len(actors), pool.max_size))  # some may have replaced others
            cluster.watch.ran_on(cluster.watch.current, at_once, device, len(nodes))
            yield done.drop_columns(SIGNATURE)


def ask_for_nodes(cluster: Cluster, chunks: int, fed: bool) -> Node:
    """For a pool that does this many chunks. `fed` says that CPUs prepare them. Returns all
    that it can use."""
    capacity = cluster.start()
    gpus = min(capacity.gpus, chunks)
    cpus = min(capacity.cpus, chunks)
    if gpus:
        cpus = min(cpus, gpus * FEEDING_CPUS_PER_GPU) if fed else 0
    cluster.grow([ONE_GPU] * gpus + [ONE_CPU] * cpus, least=[ONE_GPU if gpus else ONE_CPU])
    return Node(cpus, gpus)


def _fused(feed: Step, factory: Factory) -> Factory:
    def build(device: torch.device) -> Step:
        step = factory(device)
        return lambda chunk: step(feed(chunk))

    return build


def _pool(cluster: Cluster, capacity: Capacity, chunks: int, threads: int) -> "ActorPoolStrategy":
    from ray.data import ActorPoolStrategy

    size = min(capacity.gpus or capacity.cpus, chunks)
    gpus_limited = capacity.gpus > 0 and cluster.compute.cluster_gpus is not None
    # A cluster may be shared or still growing. So work begins with whatever is free, and the pool
    # takes in the nodes that join.
    return ActorPoolStrategy(
        min_size=size if cluster.private else 1,
        initial_size=size,
        max_size=size if capacity.limited or gpus_limited else chunks,
        max_concurrent_calls_per_actor=threads,
        enable_true_multi_threading=threads > 1,
        max_tasks_in_flight_per_actor=threads + 1,
    )
