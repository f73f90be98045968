"""Training every variant with several seeds, and the table of their scores."""

import dataclasses
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from vistaray.models.config import Config
from vistaray.models.metrics import Scores
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.recipes.base import Recipe, Variant
from vistaray.pipelines.runtime.capacity import Share
from vistaray.pipelines.runtime.console import Bar
from vistaray.pipelines.runtime.session import unwrapped_errors
from vistaray.pipelines.training.job import Job
from vistaray.pipelines.training.launch import launch, release_workers
from vistaray.pipelines.training.progress import on_this_node
from vistaray.pipelines.training.worker import Plan, succeeded, task_of, work

# Each run on a cluster has a Ray Train controller, which takes some hundred MB on the head.
MOST_AT_ONCE = 16
Key = tuple[str, int]  # a variant and a seed
Summary = dict[str, dict[str, float]]  # for each score, its "mean" and "std" over the seeds


class Compared(NamedTuple):
    split: str  # that the scores are of
    variants: dict[str, Summary]
    markdown: str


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
                name, seed = waiting.pop(0)
                call = _start(job, plans[name, seed], variants[name])
                running[call] = name, seed
            (done,), _ = ray.wait(list(running))
            with unwrapped_errors():
                yield running.pop(done), ray.get(done)
    finally:
        for call, key in running.items():
            ray.cancel(call, force=True)
            release_workers(plans[key].folder)


def _data_key(job: Job, config: Config) -> tuple[object, ...]:
    """The same for all variants that can share their prepared data."""
    return tuple(getattr(config, name) for name in job.recipe.data_settings)


def _plans(
    job: Job, variants: dict[str, Variant], keys: Sequence[Key], share: Share
) -> dict[Key, Plan]:
    config = job.request.config
    shipped = {_data_key(job, config): job.data}
    plans = {}
    for name, seed in keys:
        varied = changed(config, variants[name].settings | {"seed": seed})
        data_key = _data_key(job, varied)
        if data_key not in shipped:
            shipped[data_key] = job.shipped(job.prepare(varied))
        folder_name = storage.digest(name, str(seed))[:8]
        plan = job.plan(varied, folder_name, share, test=True)
        plans[name, seed] = dataclasses.replace(plan, data=shipped[data_key])
    return plans


def _all_scores(
    job: Job, variants: dict[str, Variant], keys: Sequence[Key]
) -> dict[Key, dict[str, Scores]]:
    """Each run's scores are saved as it ends, so the same command trains only the others."""
    path = f"{job.folder}/scores.json"
    results = {(name, seed): scores for name, seed, scores in storage.read_json(path) or []}
    at_once, share = job.side_by_side(min(len(keys), job.runs))
    plans = _plans(job, variants, [key for key in keys if key not in results], share)
    with Bar("Comparing", len(keys), "runs") as bar:
        for key, scores in _run(job, plans, variants, at_once):
            results[key] = scores
            storage.write_json(path, [[*done, held] for done, held in results.items()])
            storage.remove(plans[key].folder)
            bar.update(len(results))
    return results


def compare_variants(job: Job, seeds: int) -> Compared:
    config = job.request.config
    variants = job.recipe.variants(config, job.prepared)
    all_seeds = range(config.seed, config.seed + seeds)
    keys = [(name, seed) for name in variants for seed in all_seeds]
    results = _all_scores(job, variants, keys)

    split = "test" if results[keys[0]]["test"] else "valid"
    summaries = {
        name: _summary([results[name, seed][split] for seed in all_seeds]) for name in variants
    }
    table = _markdown(summaries, job.recipe)

    for name, seed in keys:
        settings = variants[name].settings | {"seed": seed}
        tags = {"mlflow.parentRunId": job.run.id, "variant": name}
        with job.tracker.start(f"{name}, seed {seed}", settings, tags).watched() as child:
            child.log_scores(results[name, seed], {})
    with tempfile.TemporaryDirectory(prefix="vistaray-") as folder:
        Path(folder, "comparison.md").write_text(table, encoding="utf-8")
        job.run.log_folder(folder)
    return Compared(split, summaries, table)


def _summary(runs: list[Scores]) -> Summary:
    summary = {}
    for name in runs[0]:
        values = [run[name] for run in runs]
        spread = np.std(values, ddof=1) if len(values) > 1 else 0
        summary[name] = {"mean": float(np.mean(values)), "std": float(spread)}
    return summary


def _markdown(summaries: dict[str, Summary], recipe: Recipe) -> str:
    """Percentages, as mean ± standard deviation over seeds."""
    first = next(iter(summaries.values()))
    columns = recipe.comparison_columns(list(first))
    titles = [re.sub(r"([|<>\\`*\[\]])", r"\\\1", title) for title in columns.values()]
    lines = [["Variant", *titles], ["---", *["---:"] * len(columns)]]
    for name, summary in summaries.items():
        shown = [summary[column] for column in columns]
        cells = [f"{100 * score['mean']:.1f} ± {100 * score['std']:.1f}" for score in shown]
        lines.append([name, *cells])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
