"""Carrying a run's progress from its workers to the process that launched it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.train import UserCallback
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.training.loop import OnProgress, Progress

SILENCE_SECONDS = 90  # before the user is told what the run may be waiting for


class Forward(UserCallback):
    """Ray Train calls this in its controller's process, with what the workers reported."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        self.queue.put(metrics[0])


def on_this_node() -> dict[str, Any]:
    """Ray's options for a process that holds no resources, and must outlive the workers' nodes."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}


@contextmanager
def following(on_progress: OnProgress, waiting_for: str) -> Iterator[Queue]:
    """A queue whose items are passed to `on_progress`, all of them by the end of the block. If
    that raises, the queue ends, so the run fails at its next report and the block raises it."""
    queue = Queue(actor_options=on_this_node())
    actor: Any = queue.actor
    errors: list[Exception] = []

    def follow() -> None:
        try:
            for progress in _items(queue, waiting_for):
                on_progress(progress)
        except ray.exceptions.RayError:  # the block has failed, and ended the queue
            pass
        except Exception as error:
            errors.append(error)
            ray.kill(actor)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield queue
        queue.put(None)
        thread.join()
    finally:
        ray.kill(actor)
        if errors:
            raise errors[0] from None


def _items(queue: Queue, waiting_for: str) -> Iterator[Progress]:
    """Up to the first None."""
    while True:
        try:
            progress = queue.get(timeout=SILENCE_SECONDS)
        except Empty:
            note(
                f"No word from {waiting_for} for {SILENCE_SECONDS} s. They may be waiting for "
                "nodes (see `ray status`), copying features or scoring."
            )
            continue
        if progress is None:
            return
        yield progress
