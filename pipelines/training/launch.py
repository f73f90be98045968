"""Running a plan on Ray Train or, for one worker on this machine, as a task."""

import time
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from ray.util.queue import Queue

from vistaray.models.devices import required_card
from vistaray.models.errors import DivergedError, InputError, VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.runtime import ray_private
from vistaray.pipelines.runtime.process import quiet_libraries
from vistaray.pipelines.runtime.session import unwrapped_errors
from vistaray.pipelines.training.loop import OnProgress
from vistaray.pipelines.training.progress import Forward, following
from vistaray.pipelines.training.worker import Plan, Trained, work

RESTARTS = 5


def launch(
    plan: Plan,
    workers: int,
    rendezvous: str | None,
    on_progress: OnProgress,
    restarts: int = RESTARTS,
) -> Trained | VistarayError:
    """`rendezvous` is a private folder for the workers to find each other in, if all of them are
    on this machine."""
    share = plan.share
    described = f"{workers} worker(s), each with {share.cpus:g} CPU(s) and {share.gpus:g} GPU(s),"
    with following(on_progress, described) as queue, unwrapped_errors():
        if workers == 1 and plan.local:  # a task starts seconds sooner than a Ray Train run
            return _as_task(plan, queue, restarts)
        return _on_ray_train(plan, workers, rendezvous, queue, restarts)


def _gave_up(error: Exception, restarts: int) -> VistarayError:
    return VistarayError(f"Training failed, after {restarts} restart(s): {error}")


def _as_task(plan: Plan, queue: Queue, restarts: int) -> Trained | VistarayError:
    task: Any = ray.remote(
        num_cpus=plan.share.cpus,
        num_gpus=plan.share.gpus,
        max_retries=restarts,
        max_calls=1 if plan.share.gpus else 0,  # a card is free only once its process has ended
    )(work)
    call = task.remote(plan, lambda progress: queue.put_nowait(progress))
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise _gave_up(error, restarts) from None
    except BaseException:
        ray.cancel(call, force=True)
        raise


def _on_ray_train(
    plan: Plan, workers: int, rendezvous: str | None, queue: Queue, restarts: int
) -> Trained | VistarayError:
    quiet_libraries()
    storage.remove(_reservation_file(plan.folder))
    if plan.share.gpus or workers == 1:
        rendezvous = None
    over_tcp = workers > 1 and not rendezvous
    filesystem, folder = storage.arrow_filesystem(plan.folder)
    trainer = ray_private.trainer_class(sets_up_torch=over_tcp)(
        _train_worker,
        train_loop_config={"plan": plan, "rendezvous": rendezvous},
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers,
            use_gpu=plan.share.gpus > 0,
            resources_per_worker=plan.share.resources,
        ),
        run_config=ray.train.RunConfig(
            name="ray",
            storage_filesystem=filesystem,
            storage_path=folder,
            failure_config=ray.train.FailureConfig(max_failures=restarts),
            callbacks=[Forward(queue)],  # type: ignore[list-item]
        ),
    )
    try:
        with unwrapped_errors():
            outcome = trainer.fit().return_value
    except SystemExit:  # how Ray Train ends after Ctrl-C
        raise KeyboardInterrupt from None
    except ray.train.TrainingFailedError as error:
        raise _gave_up(error, restarts) from None
    if outcome is None:
        raise KeyboardInterrupt
    return outcome


def _train_worker(settings: dict[str, Any]) -> Trained | VistarayError:
    plan: Plan = settings["plan"]
    context = ray.train.get_context()
    rank = context.get_world_rank()
    size = context.get_world_size()
    group = ray.util.get_current_placement_group()
    if rank == 0 and group:
        storage.write_json(_reservation_file(plan.folder), group.id.hex())
    if plan.share.gpus and size > 1:  # each worker sees the cards of all those on its node
        from ray.train.torch import get_device

        required_card()
        torch.cuda.set_device(get_device())
    if settings["rendezvous"]:
        # Torch's TCP store would listen on every interface.
        path = broadcast_from_rank_zero(f"{settings['rendezvous']}/{time.time_ns()}")
        dist.init_process_group("gloo", f"file://{path}", world_size=size, rank=rank)
    outcome = work(plan, lambda progress: ray.train.report(dict(progress)))
    # Only these two strike all ranks alike. After another, such as a full disk on one node, the
    # other ranks would wait for this one until torch gave up. Raising it makes Ray end them.
    strikes_all = isinstance(outcome, InputError | DivergedError)
    if size > 1 and isinstance(outcome, VistarayError) and not strikes_all:
        raise outcome
    return outcome


def _reservation_file(folder: str) -> str:
    return f"{folder}/workers.json"


def release_workers(folder: str) -> None:
    """Free what a run reserved, after the process that drove it was killed, as a stopped trial
    is."""
    group_id = storage.read_json(_reservation_file(folder))
    if group_id:
        ray_private.remove_reservation(group_id)
