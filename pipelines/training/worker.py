"""What a worker does with a plan: stage the features, run the loop, score the result."""

import os
from dataclasses import dataclass

import ray
import torch

from vistaray.models.config import Config
from vistaray.models.devices import CPU, device_name, required_card, use_card_share
from vistaray.models.errors import VistarayError
from vistaray.models.metrics import Scores
from vistaray.models.ranks import Ranks
from vistaray.models.task import Finding, Outputs, Task
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.runtime.capacity import Share
from vistaray.pipelines.runtime.process import own_process
from vistaray.pipelines.storage.scratch import staging_folder
from vistaray.pipelines.training.loop import Loop, OnProgress


@dataclass(frozen=True)
class Plan:
    config: Config
    data: ray.ObjectRef  # the task's data and its stored features
    folder: str  # for the checkpoint
    job: str  # names the staged features, which all of a job's runs on a node share
    share: Share
    local: bool  # Ray runs on this machine alone
    splits: tuple[str, ...] = ("valid",)  # to score; a sweep's trials never see test
    ranked_by: str | None = None  # a score that every epoch must give, for a sweep to rank by


@dataclass
class Trained:
    scores: dict[str, Scores]
    outputs: dict[str, Outputs]
    history: list[Scores]
    best_epoch: int
    findings: dict[str, Finding]
    nodes: list[str]  # of each rank
    device: str  # "cpu", or the card's name


def task_of(plan: Plan) -> Task:
    """With its features memory-mapped from this node's copy."""
    data, selections = ray.get(plan.data)
    folder = staging_folder(plan.job)
    features = {name: chosen.staged(folder) for name, chosen in selections.items()}
    device = CPU
    if plan.share.gpus:
        device = required_card()
        use_card_share(plan.share.gpus)
    recipe = recipe_named(plan.config.model)
    return recipe.task(plan.config, data, features, device, Ranks.current())


def _set_up_process(share: Share) -> None:
    own_process()
    torch.set_num_threads(min(share.threads, os.cpu_count() or 1))
    torch.set_flush_denormal(True)  # dying gradients would otherwise slow a CPU many times over


def work(plan: Plan, on_progress: OnProgress | None = None) -> Trained | VistarayError:
    """An error that a retry would only repeat is returned, so that Ray does not retry it."""
    _set_up_process(plan.share)
    try:
        return _train_and_score(plan, on_progress)
    except VistarayError as error:
        return error
    except torch.OutOfMemoryError:
        advice = f"Lower batch_size, as with --set batch_size={max(plan.config.batch_size // 2, 1)}"
        if plan.share.gpus < 1:
            advice += ", or give each run more of the card with --gpus-per-worker"
        return VistarayError(f"The GPU ran out of memory. {advice}.")


def _train_and_score(plan: Plan, on_progress: OnProgress | None) -> Trained:
    task = task_of(plan)
    loop = Loop(task, plan.folder, on_progress, plan.ranked_by)
    state = loop.run()
    scores: dict[str, Scores] = {split: {} for split in plan.splits}
    outputs: dict[str, Outputs] = {}
    for split in plan.splits:
        if len(task.splits[split]):
            scores[split], outputs[split] = task.evaluate(loop.network, split)
    return Trained(
        scores=scores,
        outputs=outputs if "test" in plan.splits else {},  # only a finished run reports them
        history=state.history,
        best_epoch=state.best_epoch,
        findings=task.findings(loop.network),
        nodes=task.ranks.collect(ray.get_runtime_context().get_node_id()),
        device=device_name(task.device),
    )


def succeeded(outcome: Trained | VistarayError) -> Trained:
    if isinstance(outcome, VistarayError):
        raise outcome
    return outcome
