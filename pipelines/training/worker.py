"""What a worker does with a plan: stage the features, run the loop, score the result."""

from dataclasses import dataclass
from typing import Any

import ray
import torch

from vistaray.models.devices import CPU, best_device
from vistaray.models.errors import VistarayError
from vistaray.models.metrics import Scores
from vistaray.models.ranks import Ranks
from vistaray.models.task import Finding, Outputs, Task
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.runtime.capacity import Share
from vistaray.pipelines.storage.scratch import staging_folder
from vistaray.pipelines.training.loop import Loop, OnProgress


@dataclass(frozen=True)
class Plan:
    config: Any
    data: Any  # a Ray reference to the task's data and its stored features
    folder: str  # for the checkpoint and progress
    job: str  # names the staged features, which all of a job's runs on a node share
    share: Share
    splits: tuple[str, ...] = ("valid",)  # to score; a sweep's trials never see test


@dataclass
class Trained:
    scores: dict[str, Scores]
    outputs: dict[str, Outputs]
    history: list[dict[str, float]]
    best_epoch: int
    findings: dict[str, Finding]
    nodes: list[str]  # of each rank


def task_of(plan: Plan) -> Task:
    """With its features memory-mapped from this node's copy."""
    data, selections = ray.get(plan.data)
    folder = staging_folder(plan.job)
    features = {name: chosen.staged(folder) for name, chosen in selections.items()}
    device = best_device() if plan.share.gpus else CPU
    recipe = recipe_named(plan.config.model)
    return recipe.task(plan.config, data, features, device, Ranks.current())


def work(plan: Plan, on_progress: OnProgress | None = None) -> Trained | VistarayError:
    """An error that a retry would only repeat is returned, so that Ray does not retry it."""
    torch.set_num_threads(plan.share.threads)
    torch.set_flush_denormal(True)  # dying gradients would otherwise slow a CPU many times over
    try:
        task = task_of(plan)
        loop = Loop(task, plan.folder, on_progress)
        state = loop.run()
    except VistarayError as error:
        return error
    scored = {
        name: task.evaluate(loop.network, name) for name in plan.splits if len(task.splits[name])
    }
    return Trained(
        scores={name: scored[name][0] if name in scored else {} for name in plan.splits},
        outputs={name: outputs for name, (_, outputs) in scored.items()}
        if "test" in plan.splits
        else {},
        history=state.history,
        best_epoch=state.best_epoch,
        findings=task.findings(loop.network),
        nodes=task.ranks.collect(ray.get_runtime_context().get_node_id()),
    )


def succeeded(outcome: Trained | VistarayError) -> Trained:
    if isinstance(outcome, VistarayError):
        raise outcome
    return outcome
