"""MLflow runs. Only the driver talks to MLflow, through a client of its own, so the caller's
active run and tracking URI are never touched."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.registry import artifacts
from vistaray.pipelines.registry.database import Database
from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.registry.relocation import EXPERIMENT, IN_STORE_TAG, artifact_root
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.runtime.process import environment, quiet_libraries

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

# After MLflow fails to take an epoch's curves, training goes on for this long before the next try.
CURVES_PAUSE_SECONDS = 60
# For what can be done later, or not at all.
HURRIED_SECONDS = 5


class Tracker:
    """The server that MLFLOW_TRACKING_URI names, or else SQLite and artifacts inside the store."""

    def __init__(self, store: str) -> None:
        self.store = store
        self.server = os.environ.get("MLFLOW_TRACKING_URI")
        self.database = Database(store)

    def exists(self) -> bool:
        return bool(self.server) or self.database.exists()

    @contextmanager
    def client(self, write: bool = True) -> Iterator["MlflowClient"]:
        """Do not nest these: the store's database is locked during the block."""
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        quiet_libraries()
        try:
            with nullcontext(self.server) if self.server else self.database.opened(write) as uri:
                yield MlflowClient(uri, uri)
        except MlflowException as error:
            message = f"MLflow at {self.server or self.database.path}: {error.message}"
            raise TrackingError(storage.redacted(message), error.error_code) from None

    def _experiment(self, client: "MlflowClient") -> "Experiment":
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        root = None if self.server else artifact_root(self.store)
        experiment = client.get_experiment_by_name(name) or _new_experiment(client, name, root)
        if experiment.lifecycle_stage == "deleted":
            raise InputError(
                f"The MLflow experiment {name!r} has been deleted, so it takes no runs. Restore it "
                f"with `mlflow experiments restore -x {experiment.experiment_id}`, or name another "
                "in MLFLOW_EXPERIMENT_NAME."
            )
        if root and IN_STORE_TAG not in experiment.tags:
            in_store = "true" if experiment.artifact_location == root else "false"
            client.set_experiment_tag(experiment.experiment_id, IN_STORE_TAG, in_store)
        return experiment

    def check(self) -> None:
        """Find out now, not after hours of work, if a run or its model could not be recorded."""
        if not self.server and storage.is_s3(self.store) and re.search("[?#]", self.store):
            raise InputError(
                f"MLflow cannot keep models in {self.store}, because of the ? or # in its name."
            )
        with self.client() as client:
            location = self._experiment(client).artifact_location
        artifacts.check_writable(location, self.server)

    def start(
        self,
        name: str,
        params: Mapping[str, Any],
        tags: Mapping[str, str],
        resume: str | None = None,
    ) -> "Run":
        """A new run, or the one with id `resume` if it is still there."""
        from mlflow.entities import Param

        if resume:
            try:
                with self.client() as client:
                    client.update_run(resume, "RUNNING")
                    return Run(self, resume, len(client.get_metric_history(resume, "train_loss")))
            except TrackingError as error:
                if not error.not_found:
                    raise
        with self.client() as client:
            experiment = self._experiment(client).experiment_id
            run_id = client.create_run(experiment, tags=dict(tags), run_name=name).info.run_id
            listed = [Param(key, storage.redacted(str(value))) for key, value in params.items()]
            client.log_batch(run_id, params=listed)
        return Run(self, run_id)


def _new_experiment(client: "MlflowClient", name: str, root: str | None) -> "Experiment":
    from mlflow.exceptions import MlflowException

    try:
        client.create_experiment(name, root)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job was quicker
            raise
    experiment = client.get_experiment_by_name(name)
    assert experiment
    return experiment


def metric_name(name: str) -> str:
    """A group's name is the user's text, and MLflow allows few characters."""
    score, slash, group = name.partition("/")
    return score + slash + re.sub(r"[^\w -]", "_", group)[:200]


class Run:
    def __init__(self, tracker: Tracker, run_id: str, epochs_logged: int = 0) -> None:
        self.tracker = tracker
        self.id = run_id
        self.epochs_logged = epochs_logged
        self.retry_at = 0.0

    def log(
        self, metrics: Mapping[str, float], step: int = 0, tags: Mapping[str, str] | None = None
    ) -> None:
        from mlflow.entities import Metric, RunTag

        now = int(time.time() * 1000)
        listed = [Metric(metric_name(name), value, now, step) for name, value in metrics.items()]
        with self.tracker.client() as client:
            client.log_batch(self.id, listed, tags=[RunTag(*tag) for tag in (tags or {}).items()])

    def tag(self, tags: Mapping[str, str]) -> None:
        self.log({}, tags=tags)

    def log_scores(
        self, scores: Mapping[str, Mapping[str, float]], tags: Mapping[str, str]
    ) -> None:
        metrics: dict[str, float] = {}
        for split, held in scores.items():
            metrics |= {f"{split}_{name}": value for name, value in held.items()}
        self.log(metrics, tags=tags)

    def log_curves(self, history: Sequence[Mapping[str, float]], patient: bool = False) -> None:
        """Log the epochs that are not logged yet. If `patient`, an outage only postpones them."""
        if patient and time.monotonic() < self.retry_at:
            return
        try:
            with storage.impatient(HURRIED_SECONDS) if patient else nullcontext():
                for entry in history[self.epochs_logged :]:
                    self._log_epoch(entry)
                    self.epochs_logged += 1
        except (VistarayError, OSError) as error:
            if not patient:
                raise
            self.retry_at = time.monotonic() + CURVES_PAUSE_SECONDS
            reason = "S3 is away." if isinstance(error, storage.OutageError) else error
            note(f"Training goes on, and its curves will be logged later. {reason}")

    def _log_epoch(self, entry: Mapping[str, float]) -> None:
        curves = {"train_loss": entry["train_loss"]}
        for name, value in entry.items():
            if name not in ("epoch", "train_loss"):
                curves[f"epoch_valid_{name}"] = value
        self.log(curves, int(entry["epoch"]))

    def artifact_uri(self) -> str:
        with self.tracker.client(write=False) as client:
            return str(client.get_run(self.id).info.artifact_uri)

    def log_folder(self, folder: str, name: str | None = None) -> None:
        artifacts.upload(folder, self.artifact_uri(), name, self.tracker.server)

    def end(self, status: str) -> None:
        with self.tracker.client() as client:
            client.set_terminated(self.id, status)

    def abandon(self, status: str) -> None:
        """End the run if MLflow answers at once. A job that is failing has no time to wait."""
        hurry = {
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "MLFLOW_HTTP_REQUEST_TIMEOUT": str(HURRIED_SECONDS),
        }
        with (
            suppress(VistarayError, OSError),
            environment(hurry),
            storage.impatient(HURRIED_SECONDS),
        ):
            self.end(status)

    @contextmanager
    def watched(self) -> Iterator["Run"]:
        """Mark the run as finished, failed or killed, as the block turns out."""
        try:
            yield self
        except BaseException as error:
            self.abandon("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        self.end("FINISHED")
