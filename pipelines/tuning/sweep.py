"""A sweep on Ray Tune: Optuna proposes settings, and ASHA stops the trials that lag."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray import tune

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.registry.tracking import Run, TrackingError
from vistaray.pipelines.runtime.cluster import root_cause
from vistaray.pipelines.runtime.console import Bar, note
from vistaray.pipelines.runtime.process import quiet_libraries
from vistaray.pipelines.training.job import Job
from vistaray.pipelines.training.launch import RESTARTS, release_workers
from vistaray.pipelines.training.worker import Plan
from vistaray.pipelines.tuning.asha import Scheduler
from vistaray.pipelines.tuning.ledger import Ledger, Trial
from vistaray.pipelines.tuning.proposals import Proposals, next_settings
from vistaray.pipelines.tuning.trial import run_trial

DEFAULT_CONCURRENT = 4  # with more at once, Optuna has fewer results to learn from


class Sweep(tune.Callback):
    """Tune asks this for each trial's settings and tells it what became of them."""

    def __init__(self, job: Job, space: dict[str, Any], metric: str) -> None:
        self.job, self.space, self.config = job, space, job.request.config
        job.recipe.check_metric(metric, job.prepared.data)
        self.ledger = Ledger(job.folder, self.config, metric)
        self.waiting = [trial for trial in self.ledger.trials if trial.status == "running"]
        self.runs: dict[int, Run] = {}
        self.cleared: set[int] = set()
        self.began: dict[int, float] = {}

    def plan(self, trial: Trial, **options: Any) -> Plan:
        return self.job.plan(
            changed(self.config, trial.settings), f"trial-{trial.number}", **options
        )

    def _suggest(self) -> dict[str, Any] | None:
        if time.time() > self.deadline:
            return None
        if self.waiting:
            trial = self.waiting.pop(0)
        else:
            trial = Trial(len(self.ledger.trials), next_settings(self.ledger, self.space))
            self.ledger.trials.append(trial)
            self.ledger.save()
        plan = self.plan(trial, share=self.share)
        return {
            "number": trial.number,
            "plan": plan,
            "deadline": self.deadline,
            "metric": self.ledger.metric,
            "workers": self.job.request.workers,
            "meet": self.job.meet,
        }

    def run(self, count: int, max_concurrent: int | None, seconds: float | None) -> Trial:
        """Bring the sweep to `count` trials, and return the best."""
        job, workers = self.job, self.job.request.workers
        # Trials watch the clock themselves, so none is killed before it can say what it holds.
        self.deadline = time.time() + (math.inf if seconds is None else seconds)
        ended = len(self.ledger.trials) - len(self.waiting)
        slots = job.capacity.gpus / job.share.gpus if job.share.gpus else job.capacity.cpus
        at_once = max(
            1, min(max_concurrent or DEFAULT_CONCURRENT, int(slots // workers), count - ended)
        )
        self.share = job.capacity.share(workers, job.share.gpus, at_once)
        # A trial that only starts a Ray Train run holds no CPU, or its workers could wait for ever.
        held: dict[str, Any] = (
            {"CPU": self.share.cpus, "GPU": self.share.gpus}
            if workers == 1
            else {"memory": 1 << 26}
        )
        quiet_libraries()
        with Bar("Sweep", count, "trials") as self.bar, self._children_marked():
            if count > ended:
                tune.run(
                    run_trial,
                    name="tune",
                    storage_path=job.folder,
                    num_samples=count - ended,
                    search_alg=Proposals(self._suggest),
                    scheduler=Scheduler(self.ledger),
                    callbacks=[self],
                    resources_per_trial=tune.PlacementGroupFactory([held]),
                    max_concurrent_trials=at_once,
                    max_failures=RESTARTS,
                    reuse_actors=workers == 1,
                    raise_on_failed_trial=False,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                    verbose=0,
                )
        for trial in self.ledger.trials:
            if trial.status == "running":
                self._end(trial, "stopped")
        best = self.ledger.best() or next(
            (t for t in self.ledger.trials if t.status != "failed"), None
        )
        if best is None and self.ledger.trials:
            error = self.ledger.trials[0].error
            storage.remove(self.ledger.path)
            raise VistarayError(f"Every trial failed. The first: {error}")
        return best or Trial(0, {})

    @contextmanager
    def _children_marked(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for number, run in self.runs.items():
                if self.ledger.trials[number].status == "running":
                    run.abandon("KILLED")
            raise

    def _log(self, trial: Trial, status: str | None = None) -> None:
        """MLflow being down does not stop a sweep; `trials.csv` has every trial regardless."""
        with suppress(TrackingError, OSError):
            if trial.number not in self.runs:
                tags = {"mlflow.parentRunId": self.job.run.id}
                self.runs[trial.number] = self.job.tracker.start(
                    f"trial {trial.number}", trial.settings, tags, trial.run_id
                )
                trial.run_id = self.runs[trial.number].id
            run = self.runs[trial.number]
            run.log_curves(trial.history, patient=True)
            if status:
                run.log_scores(
                    {"valid": trial.scores},
                    {"outcome": status} | ({"error": trial.error[:2000]} if trial.error else {}),
                )
                run.end({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[status])

    def _end(self, trial: Trial, status: str) -> None:
        trial.status = status
        if trial.error:
            note(f"Trial {trial.number} failed, and the sweep goes on. {trial.error}")
        release_workers(f"{self.job.folder}/trial-{trial.number}")
        self._log(trial, status)
        self.ledger.save()
        best = self.ledger.best()
        ended = [other for other in self.ledger.trials if other.status != "running"]
        detail = ""
        if best and best.scores:  # only the leader's checkpoint can still be needed
            detail = f"best valid {self.ledger.metric} {best.scores[self.ledger.metric]:.4f}"
            for number in {other.number for other in ended} - self.cleared - {best.number}:
                storage.remove(f"{self.job.folder}/trial-{number}")
                self.cleared.add(number)
        self.bar.update(len(ended), detail)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.began[trial.config["number"]] = time.time()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        mine, news = self.ledger.trials[trial.config["number"]], json.loads(result["news"])
        mine.history, mine.scores = news["history"], news.get("scores", {})
        mine.error = news.get("error")
        mine.start_seconds = round(max(0.0, news["ready"] - self.began[mine.number]), 2)
        self._log(mine)
        self.ledger.save()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        mine = self.ledger.trials[trial.config["number"]]
        self._end(mine, "failed" if mine.error else "finished" if mine.scores else "stopped")

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        release_workers(f"{self.job.folder}/trial-{trial.config['number']}")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        mine = self.ledger.trials[trial.config["number"]]
        error = trial.get_pickled_error() or trial.get_error() or VistarayError("its process died")
        mine.error = storage.redacted(str(root_cause(error)).strip().splitlines()[-1])
        self._end(mine, "failed")
