"""MLflow runs. Only the driver talks to MLflow, through a client of its own, so the caller's
active run and tracking URI are never touched."""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from filelock import FileLock

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.registry.database import borrowed
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.runtime.process import environment, quiet_libraries

EXPERIMENT = "vistaray"


class TrackingError(VistarayError):
    """MLflow cannot be reached, or refused."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.not_found = code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


class Tracker:
    """The server that MLFLOW_TRACKING_URI names, or else SQLite and artifacts inside the store."""

    def __init__(self, store: str) -> None:
        self.store, self.server = store, os.environ.get("MLFLOW_TRACKING_URI")
        self.database = self.file = f"{store}/mlflow.db"
        if storage.is_s3(store) and not self.server:
            self._scratch = tempfile.TemporaryDirectory(prefix="vistaray-")
            self.file = f"{self._scratch.name}/mlflow.db"
        self.uri = self.server or f"sqlite:///{self.file}"
        self._client: Any = None

    def exists(self) -> bool:
        return bool(self.server) or storage.is_file(self.database)

    @contextmanager
    def client(self, write: bool = True) -> Iterator[Any]:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        quiet_libraries()
        try:
            with ExitStack() as stack:
                if self.file != self.database:
                    stack.enter_context(borrowed(self.database, self.file, write))
                elif write and not self.server:  # jobs that create the database at once corrupt it
                    stack.enter_context(FileLock(f"{self.file}.lock"))
                if self._client is None:
                    self._client = MlflowClient(self.uri, self.uri)
                yield self._client
        except MlflowException as error:
            place = self.server or self.database
            raise TrackingError(
                storage.redacted(f"MLflow at {place}: {error.message}"), error.error_code
            ) from None

    def _experiment(self, client: Any) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        if found := client.get_experiment_by_name(name):
            return str(found.experiment_id)
        return str(
            client.create_experiment(name, None if self.server else f"{self.store}/artifacts")
        )

    def check(self) -> None:
        """Find out now, not after hours of work, if a run could not be recorded."""
        with self.client() as client:
            self._experiment(client)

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
            run_id = client.create_run(
                self._experiment(client), tags=dict(tags), run_name=name
            ).info.run_id
            listed = [Param(key, storage.redacted(str(value))) for key, value in params.items()]
            client.log_batch(run_id, params=listed)
        return Run(self, run_id)


def metric_name(name: str) -> str:
    """A group's name is the user's text, and MLflow allows few characters."""
    score, slash, group = name.partition("/")
    return score + slash + re.sub(r"[^\w -]", "_", group)[:200]


class Run:
    def __init__(self, tracker: Tracker, run_id: str, epochs_logged: int = 0) -> None:
        self.tracker, self.id, self.epochs_logged = tracker, run_id, epochs_logged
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
        self.log(
            {f"{split}_{k}": v for split, held in scores.items() for k, v in held.items()},
            tags=tags,
        )

    def log_curves(self, history: Sequence[Mapping[str, float]], patient: bool = False) -> None:
        """Log the epochs that are not logged yet. If `patient`, an outage only postpones them."""
        if patient and time.monotonic() < self.retry_at:
            return
        try:
            for entry in history[self.epochs_logged :]:
                curves = {
                    f"epoch_valid_{k}": v
                    for k, v in entry.items()
                    if k not in ("epoch", "train_loss")
                }
                self.log({"train_loss": entry["train_loss"]} | curves, int(entry["epoch"]))
                self.epochs_logged += 1
        except (TrackingError, OSError) as error:
            if not patient:
                raise
            self.retry_at = time.monotonic() + 60
            note(f"Training goes on, and its curves will be logged later. {error}")

    def log_folder(self, folder: str, name: str | None = None) -> None:
        with self.tracker.client(write=False) as client:
            client.log_artifacts(self.id, folder, name)

    def end(self, status: str) -> None:
        with self.tracker.client() as client:
            client.set_terminated(self.id, status)

    def abandon(self, status: str) -> None:
        """End the run if MLflow answers at once. A job that is failing has no time to wait."""
        hurry = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "5"}
        with suppress(TrackingError, OSError), environment(hurry):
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
