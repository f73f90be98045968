"""vistaray tune"""

from dataclasses import asdict, dataclass
from typing import Any, Unpack

from vistaray.jobs.options import (
    Duration,
    Table,
    TrainOptions,
    Yaml,
    at_least_one,
    request_of,
    seconds_of,
    verb,
)
from vistaray.jobs.results import Block
from vistaray.jobs.train import DryRun, Training, next_commands, train
from vistaray.models.errors import InputError, suggest


@dataclass(repr=False, kw_only=True)
class Tuning(Training):
    trials: int
    metric: str
    trial_results: list[dict[str, Any]]
    best_trial: int
    best_config: dict[str, Any]
    config_path: str

    def blocks(self) -> list[Block]:
        grid: list[list[Any]] = [["trial", "status", "epochs", f"valid {self.metric}", "settings"]]
        for row in self.trial_results:
            settings = " ".join(
                f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}"
                for k, v in row["config"].items()
            )
            grid.append([row["trial"], row["status"], row["epochs"], row["score"], settings])
        return [
            grid,
            f"Trial {self.best_trial} won. To train it again: --config {self.config_path}",
            *super().blocks(),
        ]


@verb
def tune(
    model: str,
    table: Table,
    *,
    trials: int = 12,
    space: Yaml | None = None,
    metric: str | None = None,
    max_concurrent: int | None = None,
    time_budget: Duration | None = None,
    dry_run: bool = False,
    **options: Unpack[TrainOptions],
) -> Tuning | DryRun:
    """Search for better settings on validation, then test and register the winner.

    Args:
        model: vistanet or dman.
        table: As for train.
        trials: How many settings to try. The first is the preset's own.
        space: A YAML file of the settings to search.
        metric: The validation score to select by (macro_f1 for vistanet, map for dman).
        max_concurrent: The most trials to run at once (4, if they fit).
        time_budget: End the search after this long, such as 45m or 2h.
        dry_run: Only check the table, as train does.
    """
    from vistaray.pipelines import storage
    from vistaray.pipelines.inputs.settings import as_yaml, pairs
    from vistaray.pipelines.runtime.console import Stopwatch
    from vistaray.pipelines.tuning.spaces import search_space

    watch, request = Stopwatch(), request_of(model, table, options)
    at_least_one(trials=trials, max_concurrent=max_concurrent)
    seconds = None if time_budget is None else seconds_of(time_budget, "--time-budget")
    if (metric := metric or request.config.metrics[0]) not in request.config.metrics:
        raise InputError(f"--metric {metric}: {suggest(metric, request.config.metrics)}")
    searched = search_space(request.config, space, set(pairs(options.get("set"), "--set")))
    if dry_run:
        return train(model, table, dry_run=True, **options)

    from vistaray.pipelines.training.job import Job
    from vistaray.pipelines.training.publishing import publish
    from vistaray.pipelines.tuning.report import log_sweep
    from vistaray.pipelines.tuning.sweep import Sweep

    with Job(request, watch, "tune", metric, repr(searched)) as job:
        sweep = Sweep(job, searched, metric)
        with watch.stage("sweep"):
            best = sweep.run(trials, max_concurrent, seconds)
        plan = sweep.plan(best, test=True)
        with watch.stage("test"):
            trained = job.train(plan)
        path = f"{request.store}/configs/{request.name}-{job.run.id[:8]}.yaml"
        storage.write_bytes(path, as_yaml(plan.config).encode())
        facts = publish(job, plan, trained)
        results = log_sweep(sweep)
    return Tuning(
        **facts,
        trials=len(results),
        metric=metric,
        trial_results=results,
        best_trial=best.number,
        best_config=asdict(plan.config),
        config_path=path,
        next=next_commands(request, facts["model_uri"]),
        seconds=watch.seconds(),
    )
