"""Training every variant with several seeds, and the table of their scores."""

import dataclasses
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray

from vistaray.models.config import Config
from vistaray.models.metrics import Scores
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.recipes.base import Recipe, Variant
from vistaray.pipelines.runtime.console import Bar
from vistaray.pipelines.runtime.session import unwrapped_errors
from vistaray.pipelines.training.job import Job
from vistaray.pipelines.training.launch import launch, release_workers
from vistaray.pipelines.training.progress import on_this_node
from vistaray.pipelines.training.worker import Plan, succeeded, task_of, work

# Each run on a cluster has a Ray Train controller, which takes some hundred MB on the head.
MOST_AT_ONCE = 16
Key = tuple[str, int]  # a variant and a seed


def _scores(plan: Plan, variant: Variant) -> dict[str, Scores]:
    if variant.control:
        return variant.control(task_of(plan))
    return succeeded(work(plan)).scores


def _scores_on_ray_train(plan: Plan, workers: int, rendezvous: str | None) -> dict[str, Scores]:
    return succeeded(launch(plan, workers, rendezvous, lambda progress: None)).scores


def _start(job: Job, plan: Plan, variant: Variant) -> ray.ObjectRef:
    workers = job.request.workers
    if variant.iterates and (workers > 1 or not plan.local):
        task: Any = ray.remote(**on_this_node())(_scores_on_ray_train)
        return task.remote(plan, workers, job.rendezvous)
    task = ray.remote(num_cpus=plan.share.cpus, num_gpus=plan.share.gpus)(_scores)
    return task.remote(plan, variant)


def _run(
    job: Job, plans: dict[Key, Plan], variants: dict[str, Variant], at_once: int
) -> Iterator[tuple[Key, dict[str, Scores]]]:
    """Each run's scores, as it ends."""
    waiting = list(plans)
    running: dict[ray.ObjectRef, Key] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                name, seed = key = waiting.pop(0)
                running[_start(job, plans[name, seed], variants[name])] = key
            (done,), _ = ray.wait(list(running))
            with unwrapped_errors():
                yield running.pop(done), ray.get(done)
    finally:
        for call, key in running.items():
            ray.cancel(call, force=True)
            release_workers(plans[key].folder)


def _data_key(job: Job, config: Config) -> tuple[Any, ...]:
    """The same for all variants that can share their prepared data."""
    return tuple(getattr(config, name) for name in job.recipe.data_settings)


def compare_variants(job: Job, seeds: int) -> dict[str, Any]:
    config, path = job.request.config, f"{job.folder}/scores.json"
    variants = job.recipe.variants(config, job.prepared)
    keys = [(name, config.seed + offset) for name in variants for offset in range(seeds)]
    results = {(name, seed): scores for name, seed, scores in storage.read_json(path) or []}
    at_once, share = job.side_by_side(min(len(keys), job.runs))
    data = {_data_key(job, config): job.data}
    plans = {}
    for name, seed in (key for key in keys if key not in results):
        varied = changed(config, variants[name].settings | {"seed": seed})
        if _data_key(job, varied) not in data:
            data[_data_key(job, varied)] = job.shipped(job.prepare(varied))
        plan = job.plan(varied, storage.digest(name, str(seed))[:8], share, test=True)
        plans[name, seed] = dataclasses.replace(plan, data=data[_data_key(job, varied)])

    with Bar("Comparing", len(keys), "runs") as bar:
        for key, scores in _run(job, plans, variants, at_once):
            results[key] = scores
            storage.write_json(path, [[*done, held] for done, held in results.items()])
            storage.remove(plans[key].folder)
            bar.update(len(results))

    split = "test" if results[keys[0]]["test"] else "valid"
    summary = {
        name: _summary([results[key][split] for key in keys if key[0] == name]) for name in variants
    }
    table = _markdown(summary, job.recipe)
    for name, seed in keys:
        tags = {"mlflow.parentRunId": job.run.id, "variant": name}
        with job.tracker.start(
            f"{name}, seed {seed}", variants[name].settings | {"seed": seed}, tags
        ).watched() as child:
            child.log_scores(results[name, seed], {})
    with tempfile.TemporaryDirectory(prefix="vistaray-") as folder:
        Path(folder, "comparison.md").write_text(table, encoding="utf-8")
        job.run.log_folder(folder)
    return {"split": split, "variants": summary, "markdown": table}


def _summary(runs: list[Scores]) -> dict[str, dict[str, float]]:
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    return {
        name: {"mean": float(np.mean(v)), "std": float(np.std(v, ddof=len(v) > 1))}
        for name, v in columns.items()
    }


def _markdown(summary: dict[str, dict[str, dict[str, float]]], recipe: Recipe) -> str:
    """Percentages, as mean ± standard deviation over seeds."""
    columns = recipe.comparison_columns(list(next(iter(summary.values()))))
    titles = [re.sub(r"([|<>\\`*\[\]])", r"\\\1", title) for title in columns.values()]
    header = ["Variant", *titles]
    lines = [header, ["---", *["---:"] * len(columns)]]
    for name, scores in summary.items():
        lines.append(
            [
                name,
                *(f"{100 * scores[c]['mean']:.1f} ± {100 * scores[c]['std']:.1f}" for c in columns),
            ]
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
