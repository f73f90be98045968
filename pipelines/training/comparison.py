"""Training every variant with several seeds, and the table of their scores."""

import dataclasses
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray

from vistaray.models.metrics import Scores
from vistaray.pipelines import storage
from vistaray.pipelines.cluster import unwrapped_errors
from vistaray.pipelines.console import Bar, note
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.training.job import Job
from vistaray.pipelines.training.launch import launch
from vistaray.pipelines.training.variants import PLAIN, variants_for
from vistaray.pipelines.training.worker import Plan, staged_data, succeeded, work

DMAN_COLUMNS = (
    *("micro_precision", "micro_recall", "micro_f1", "macro_precision", "macro_recall", "macro_f1"),
    *("map", "p_at_10", "p_at_50", "p_at_10_distance", "p_at_50_distance", "link_auc"),
)
Key = tuple[str, int]  # a variant and a seed


def _scores(plan: Plan, regression: bool) -> dict[str, Scores]:
    if regression:
        from vistaray.pipelines.training.plain import plain_scores

        return plain_scores(staged_data(plan))
    return succeeded(work(plan)).scores


def _run(job: Job, plans: dict[Key, Plan]) -> Iterator[tuple[Key, dict[str, Scores]]]:
    """One-worker runs go side by side as Ray tasks; runs with more take turns on Ray Train."""
    workers, calls = job.request.workers, {}
    for key, plan in plans.items():
        regression = key[0] == PLAIN and plan.config.model == "vistanet"
        if workers > 1 and not (regression or getattr(plan.config, "closed_form", False)):
            yield key, succeeded(launch(plan, workers, job.meet, lambda progress: None)).scores
        else:
            task = ray.remote(num_cpus=plan.share.cpus, num_gpus=plan.share.gpus)(_scores)
            calls[task.remote(plan, regression)] = key
    try:
        while calls:
            (done,), _ = ray.wait(list(calls))
            with unwrapped_errors():
                yield calls.pop(done), ray.get(done)
    finally:
        for call in calls:
            ray.cancel(call, force=True)


def compare_variants(job: Job, seeds: int) -> dict[str, Any]:
    config, path = job.request.config, f"{job.folder}/scores.json"
    variants = variants_for(config, job.prepared)
    if config.model == "vistanet" and not job.prepared.bundle.backbone:
        note("The variants that need photos are left out.")
    keys = [(name, config.seed + offset) for name in variants for offset in range(seeds)]
    results = {(name, seed): scores for name, seed, scores in storage.read_json(path) or []}
    side_by_side = 1 if job.request.workers > 1 else min(len(keys), job.capacity.cpus)
    share = job.capacity.share(job.request.workers, job.share.gpus, side_by_side)
    data, plans = {getattr(config, "hierarchy", True): job.data}, {}
    for name, seed in (key for key in keys if key not in results):
        variant = changed(config, variants[name] | {"seed": seed})
        if (nested := getattr(variant, "hierarchy", True)) not in data:
            data[nested] = job.shipped(job.prepare(variant))
        plan = job.plan(variant, storage.digest(name, str(seed))[:8], share, test=True)
        plans[name, seed] = dataclasses.replace(plan, data=data[nested])

    with Bar("Comparing", len(keys), "runs") as bar:
        for key, scores in _run(job, plans):
            results[key] = scores
            storage.write_json(path, [[*done, held] for done, held in results.items()])
            storage.remove(plans[key].folder)
            bar.update(len(results))

    split = "test" if results[keys[0]]["test"] else "valid"
    summary = {
        name: _summary([results[key][split] for key in keys if key[0] == name]) for name in variants
    }
    table = _markdown(summary, config.model)
    for name, seed in keys:
        tags = {"mlflow.parentRunId": job.run.id, "variant": name}
        with job.tracker.start(
            f"{name}, seed {seed}", variants[name] | {"seed": seed}, tags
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


def _markdown(summary: dict[str, dict[str, dict[str, float]]], model: str) -> str:
    """Percentages, as mean ± standard deviation over seeds."""
    scored = next(iter(summary.values()))
    groups = [name for name in scored if name.startswith("accuracy/")]
    columns = (
        [*groups, "accuracy", "macro_f1"]
        if model == "vistanet"
        else [c for c in DMAN_COLUMNS if c in scored]
    )
    header = [
        "Variant",
        *(re.sub(r"([|<>\\`*\[\]])", r"\\\1", name.removeprefix("accuracy/")) for name in columns),
    ]
    lines = [header, ["---", *["---:"] * len(columns)]]
    for name, scores in summary.items():
        lines.append(
            [
                name,
                *(f"{100 * scores[c]['mean']:.1f} ± {100 * scores[c]['std']:.1f}" for c in columns),
            ]
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
