"""A child run in MLflow for each trial. MLflow being away does not stop a sweep: the run is brought
up to date later, and `trials.csv` has every trial regardless."""

from contextlib import suppress

from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.registry.tracking import Run, Tracker
from vistaray.pipelines.tuning.records import Record

RUN_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
PARENT_TAG = "mlflow.parentRunId"
TRIAL_TAG = "tune_trial_id"
OUTCOME_TAG = "outcome"
MOST_ERROR_LETTERS = 2000  # MLflow bounds the length of a tag


class Children:
    """Trials are known here by Tune's id."""

    def __init__(self, tracker: Tracker, parent_id: str) -> None:
        self.tracker = tracker
        self.parent_id = parent_id
        self.run_ids: dict[str, str] = {}
        self.open_runs: dict[str, Run] = {}
        self.closed: set[str] = set()

    def find_earlier(self) -> None:
        """Take over the runs that this sweep began before it was interrupted."""
        ours = f"tags.`{PARENT_TAG}` = '{self.parent_id}' and tags.{TRIAL_TAG} != ''"
        with self.tracker.client(write=False) as client:
            experiments = [client.get_run(self.parent_id).info.experiment_id]
            page = client.search_runs(experiments, ours)
            runs = list(page)
            while page.token:
                page = client.search_runs(experiments, ours, page_token=page.token)
                runs += page
        for run in runs:
            trial_id = run.data.tags[TRIAL_TAG]
            self.run_ids[trial_id] = run.info.run_id
            if OUTCOME_TAG in run.data.tags and run.info.status != "RUNNING":
                self.closed.add(trial_id)

    def log_epochs(self, trial: Record) -> None:
        with suppress(TrackingError, OSError):
            self._run(trial).log_curves(trial.history, patient=True)

    def close(self, trial: Record) -> None:
        """Log how a trial ended, unless that is done."""
        if trial.id in self.closed:
            return
        tags: dict[str, str] = {OUTCOME_TAG: trial.status}
        if trial.nodes:
            tags["rank_nodes"] = " ".join(trial.nodes)
        if trial.error:
            tags["error"] = trial.error[:MOST_ERROR_LETTERS]
        with suppress(TrackingError, OSError):
            run = self._run(trial)
            run.log_curves(trial.history)
            run.log_scores({"valid": trial.scores or {}}, tags)
            run.end(RUN_STATUS[trial.status])
            del self.open_runs[trial.id]
            self.closed.add(trial.id)

    def abandon(self) -> None:
        for run in self.open_runs.values():
            run.abandon("KILLED")

    def _run(self, trial: Record) -> Run:
        if trial.id not in self.open_runs:
            tags = {PARENT_TAG: self.parent_id, TRIAL_TAG: trial.id}
            earlier = self.run_ids.get(trial.id)
            run = self.tracker.start(f"trial {trial.number}", trial.settings, tags, earlier)
            self.open_runs[trial.id] = run
            self.run_ids[trial.id] = run.id
        return self.open_runs[trial.id]
