"""Running a plan on Ray, while following its progress."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.runtime.cluster import unwrapped_errors
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.runtime.process import quiet_libraries
from vistaray.pipelines.training.loop import OnProgress
from vistaray.pipelines.training.worker import Plan, Trained, work

RESTARTS = 5


def _worker(settings: dict[str, Any]) -> Trained | VistarayError:
    import torch
    import torch.distributed as dist
    from ray.train import get_context
    from ray.util import get_current_placement_group

    plan, context = settings["plan"], get_context()
    if context.get_world_rank() == 0 and (group := get_current_placement_group()):
        storage.write_json(f"{plan.folder}/workers.json", group.id.hex())
    if plan.share.gpus:
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    if settings["meet"]:
        # Ranks on one machine meet in a file. Torch's TCP store would listen on every interface.
        from ray.train.collective import broadcast_from_rank_zero

        path = broadcast_from_rank_zero(f"{settings['meet']}/{time.time_ns()}")
        size = context.get_world_size()
        dist.init_process_group(
            "gloo", f"file://{path}", world_size=size, rank=context.get_world_rank()
        )
    return work(plan)


def release_workers(folder: str) -> None:
    """Free what a run reserved, after the process that drove it was killed, as a stopped trial
    is."""
    import ray
    from ray.util.placement_group import PlacementGroup

    if group := storage.read_json(f"{folder}/workers.json"):
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


@contextmanager
def _following(plan: Plan, workers: int, on_progress: OnProgress) -> Iterator[None]:
    path, done = f"{plan.folder}/progress.json", threading.Event()
    storage.remove(path)
    storage.remove(f"{plan.folder}/workers.json")

    def follow() -> None:
        heard, patience, last = time.monotonic(), 30, None
        while not done.wait(1.0 if storage.is_s3(path) else 0.2):
            with suppress(OSError):
                if (progress := storage.read_json(path)) != last and progress:
                    on_progress(last := progress)
                    heard, patience = time.monotonic(), 120
            if time.monotonic() - heard > patience:
                note(
                    f"Waiting for {workers} worker(s), each with {plan.share.cpus:g} CPU(s) and "
                    f"{plan.share.gpus:g} GPU(s): no word for {patience} s. They may be waiting "
                    "for nodes (see `ray status`), copying features or scoring."
                )
                patience += 60

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
    thread.join()
    if progress := storage.read_json(path):
        on_progress(progress)


def launch(
    plan: Plan, workers: int, meet: str | None, on_progress: OnProgress, restarts: int = RESTARTS
) -> Trained | VistarayError:
    """`meet` is a private folder if all workers are on this machine."""
    with _following(plan, workers, on_progress), unwrapped_errors():
        return _alone(plan, restarts) if workers == 1 else _ddp(plan, workers, meet, restarts)


def _alone(plan: Plan, restarts: int) -> Trained | VistarayError:
    """One worker has nobody to meet, and a task starts seconds sooner than a Ray Train run."""
    import ray

    task: Any = ray.remote(work).options(
        num_cpus=plan.share.cpus,
        num_gpus=plan.share.gpus,
        max_retries=restarts,
        retry_exceptions=[ConnectionError],
    )
    call = task.remote(plan)
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise VistarayError(f"Training failed, after {restarts} restart(s): {error}") from None
    except BaseException:
        ray.cancel(call, force=True)
        raise


def _ddp(plan: Plan, workers: int, meet: str | None, restarts: int) -> Trained | VistarayError:
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    quiet_libraries()
    share = plan.share
    meet = None if share.gpus else meet
    # TorchTrainer sets up gloo or NCCL over TCP. Its base class leaves the meeting to us.
    base: Any = DataParallelTrainer if meet else TorchTrainer

    class Trainer(base):
        def _create_default_callbacks(self) -> list[Any]:
            # That helper needs Ray's dashboard, and stalls every run's end for 12 s without one.
            # `release_workers` does its job.
            callbacks = super()._create_default_callbacks()
            return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]

    trainer = Trainer(
        _worker,
        train_loop_config={"plan": plan, "meet": meet},
        scaling_config=ScalingConfig(
            num_workers=workers,
            use_gpu=share.gpus > 0,
            resources_per_worker={"CPU": share.cpus} | ({"GPU": share.gpus} if share.gpus else {}),
        ),
        run_config=RunConfig(
            name="ray",
            storage_path=plan.folder,
            failure_config=FailureConfig(max_failures=restarts),
        ),
    )
    try:
        with unwrapped_errors():
            outcome = trainer.fit().return_value
    except SystemExit:  # how Ray Train ends after Ctrl-C
        raise KeyboardInterrupt from None
    except TrainingFailedError as error:
        raise VistarayError(f"Training failed, after {restarts} restart(s): {error}") from None
    if outcome is None:
        raise KeyboardInterrupt
    return outcome
