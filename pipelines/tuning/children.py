"""A child run in MLflow for each trial. MLflow being away does not stop a sweep: the run is brought
up to date later, and `trials.csv` has every trial regardless."""

from contextlib import suppress

from vistaray.pipelines.registry.tracking import Run, Tracker, TrackingError
from vistaray.pipelines.tuning.records import Record

RUN_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
MOST_ERROR_LETTERS = 2000  # MLflow bounds the length of a tag


class Children:
    def __init__(self, tracker: Tracker, parent_id: str) -> None:
        self.tracker = tracker
        self.parent_id = parent_id
        self.run_ids: dict[int, str] = {}  # by trial number; saved with the sweep
        self.open_runs: dict[int, Run] = {}
        self.closed: set[int] = set()

    def _run(self, trial: Record) -> Run:
        if trial.number not in self.open_runs:
            tags = {"mlflow.parentRunId": self.parent_id}
            earlier = self.run_ids.get(trial.number)
            run = self.tracker.start(f"trial {trial.number}", trial.settings, tags, earlier)
            self.open_runs[trial.number] = run
            self.run_ids[trial.number] = run.id
        return self.open_runs[trial.number]

    def log_epochs(self, trial: Record) -> None:
        with suppress(TrackingError, OSError):
            self._run(trial).log_curves(trial.history, patient=True)

    def close(self, trial: Record) -> None:
        """Log how a trial ended, unless that was done, by this process or an earlier one."""
        if trial.number in self.closed:
            return
        with suppress(TrackingError, OSError):
            if not self._closed_earlier(trial):
                self._log_end(trial)
            self.closed.add(trial.number)

    def _closed_earlier(self, trial: Record) -> bool:
        if trial.number in self.open_runs or trial.number not in self.run_ids:
            return False
        with self.tracker.client(write=False) as client:
            run = client.get_run(self.run_ids[trial.number])
        return "outcome" in run.data.tags and run.info.status != "RUNNING"

    def _log_end(self, trial: Record) -> None:
        run = self._run(trial)
        tags: dict[str, str] = {"outcome": trial.status}
        if trial.nodes:
            tags["rank_nodes"] = " ".join(trial.nodes)
        if trial.error:
            tags["error"] = trial.error[:MOST_ERROR_LETTERS]
        run.log_curves(trial.history)
        run.log_scores({"valid": trial.scores or {}}, tags)
        run.end(RUN_STATUS[trial.status])
        del self.open_runs[trial.number]

    def abandon(self) -> None:
        for run in self.open_runs.values():
            run.abandon("KILLED")
