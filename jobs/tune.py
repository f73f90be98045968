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
from vistaray.jobs.train import DryRun, Training, dry_run_of, next_commands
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
                f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
                for key, value in row["config"].items()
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
    from vistaray.pipelines.tuning.spaces import distributions_of, search_space

    watch = Stopwatch()
    at_least_one(trials=trials, max_concurrent=max_concurrent)
    request = request_of(model, table, options, runs=max_concurrent)
    seconds = None if time_budget is None else seconds_of(time_budget, "--time-budget")
    metric = metric or request.config.metrics[0]
    if metric not in request.config.metrics:
        raise InputError(f"--metric {metric}: {suggest(metric, request.config.metrics)}")
    searched = search_space(request.config, space, set(pairs(options.get("set"), "--set")))
    if dry_run:
        return dry_run_of(request, watch)

    from vistaray.pipelines.training.job import Job
    from vistaray.pipelines.training.publishing import publish
    from vistaray.pipelines.tuning.report import log_sweep, trial_rows
    from vistaray.pipelines.tuning.sweep import DEFAULT_CONCURRENT, Sweep

    at_once = min(max_concurrent or DEFAULT_CONCURRENT, trials)
    # Tune saves whether its actors are reused, which they are by trials of one worker.
    purpose = ("tune", metric, repr(distributions_of(searched)), request.workers == 1)
    with Job(request, watch, *purpose, runs=at_once) as job:
        sweep = Sweep(job, searched, metric)
        with watch.stage("sweep"):
            best = sweep.run(trials, seconds)
        plan = sweep.final_plan(best)
        with watch.stage("test"):
            trained = job.train(plan)
        nodes = {node for record in sweep.records for node in record.nodes}
        watch.ran_on("sweep", sweep.most_workers, best.device or trained.device, len(nodes))
        path = f"{request.store}/configs/{request.name}-{job.run.id[:8]}.yaml"
        storage.write_bytes(path, as_yaml(plan.config).encode())
        facts = publish(job, plan, trained)
        log_sweep(sweep)
    results = trial_rows(sweep)
    return Tuning(
        **facts,
        trials=len(results),
        metric=sweep.ranking.metric,
        trial_results=results,
        best_trial=best.number,
        best_config=asdict(plan.config),
        config_path=path,
        next=next_commands(request, facts["model_uri"]),
        seconds=watch.seconds(),
    )
