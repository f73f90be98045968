"""Running an encoder or a model over chunks of work: here, or in a pool of Ray Data actors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import torch

from vistaray.models.devices import best_device
from vistaray.pipelines.runtime.capacity import Capacity
from vistaray.pipelines.runtime.cluster import Cluster, unwrapped_errors
from vistaray.pipelines.runtime.process import collect_seldom, quiet_libraries

Step = Callable[[pa.Table], pa.Table]
Factory = Callable[[torch.device], Step]
RETRIES = 3


class _Actor:
    def __init__(self, boxed: list[Any]) -> None:
        import ray

        collect_seldom()
        torch.set_num_threads(1)  # an actor a core beats one actor on all of them
        self.step = ray.get(boxed[0])(best_device())

    def __call__(self, chunk: pa.Table) -> pa.Table:
        return self.step(chunk)


def run_here(
    chunks: Sequence[pa.Table], factory: Factory, feed: Step | None = None
) -> Iterator[pa.Table]:
    step = factory(best_device())
    return (step(feed(chunk) if feed else chunk) for chunk in chunks)


def run_on_ray(
    cluster: Cluster,
    chunks: Sequence[pa.Table],
    factory: Factory,
    feed: Step | None = None,
    ordered: bool = False,
) -> Iterator[pa.Table]:
    """`factory(device)` makes each actor's step. `feed` prepares a chunk on a CPU: in tasks of its
    own where the actors hold GPUs, so that cheap nodes can keep them busy, else in the actor."""
    capacity = cluster.start()
    import ray
    import ray.data

    quiet_libraries()
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = ordered
    with ray.data.DataContext.current(context), unwrapped_errors():
        dataset: Any = ray.data.from_arrow(list(chunks))
        whole = {"batch_size": len(chunks[0]), "batch_format": "pyarrow"}
        if feed and capacity.gpus:
            dataset = dataset.map_batches(lambda chunk: feed(chunk), max_retries=RETRIES, **whole)
        elif feed:
            factory = _fused(feed, factory)
        dataset = dataset.map_batches(
            _Actor,
            fn_constructor_args=([ray.put(factory)],),
            compute=_pool(capacity, len(chunks)),
            num_cpus=0 if capacity.gpus else 1,
            num_gpus=1 if capacity.gpus else 0,
            max_restarts=RETRIES,
            max_task_retries=RETRIES,
            **whole,
        )
        yield from dataset.iter_batches(prefetch_batches=0, **whole | {"batch_size": None})


def _fused(feed: Step, factory: Factory) -> Factory:
    def build(device: torch.device) -> Step:
        step = factory(device)
        return lambda chunk: step(feed(chunk))

    return build


def _pool(capacity: Capacity, chunks: int) -> Any:
    from ray.data import ActorPoolStrategy

    size = max(1, min(capacity.gpus or capacity.cpus, chunks))
    # A cluster may be shared or still growing, so work begins with whatever is free.
    return ActorPoolStrategy(
        min_size=size if capacity.fixed else 1,
        initial_size=size,
        max_size=size,
        max_tasks_in_flight_per_actor=2,
    )
