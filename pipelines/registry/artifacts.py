"""A run's files in MLflow's artifact store: sending them, fetching them, and trying it first."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.registry.relocation import local_folder
from vistaray.pipelines.storage import s3
from vistaray.pipelines.storage.outages import Service

if TYPE_CHECKING:
    from mlflow.store.artifact.artifact_repo import ArtifactRepository


def _repository(uri: str, server: str | None) -> "ArtifactRepository":
    # MlflowClient would remember where a run's files were before its store was copied.
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(uri, tracking_uri=server)


def _forget_s3_client() -> None:
    """MLflow keeps one for five minutes, even if it found no credentials."""
    from mlflow.store.artifact.s3_artifact_repo import _cached_get_s3_client

    _cached_get_s3_client.cache_clear()


def _refusal(uri: str, error: Exception) -> TrackingError:
    message = f"MLflow's artifact store {uri} refuses writes: {error}"
    return TrackingError(storage.redacted(message))


def upload(folder: str, uri: str, name: str | None, server: str | None) -> None:
    """By MLflow's own code, which knows every kind of artifact store and its settings."""

    def attempt() -> None:
        try:
            _repository(uri, server).log_artifacts(folder, name)
        except Exception as error:  # MLflow lets each library's own errors through
            if storage.is_s3(uri):
                _forget_s3_client()
            raise s3.meaning_of(error, uri) from None

    try:
        Service("MLflow's artifact store").call(attempt)
    except storage.OutageError:
        raise
    except Exception as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), uri) from None
        raise _refusal(uri, error) from None


def check_writable(uri: str, server: str | None) -> None:
    if uri.startswith("dbfs:"):  # Databricks takes files only inside a run
        return
    name = f"write-test-{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory(prefix="vistaray-") as folder:
        Path(folder, "empty").touch()
        try:
            upload(folder, uri, name, server)
        except TrackingError as error:
            raise InputError(
                f"{error}\nNo model could be saved, so the job has not begun."
            ) from None
    with suppress(Exception):  # a store may well allow writing and forbid deleting
        _repository(uri, server).delete_artifacts(name)


def _endpoint() -> s3.Endpoint | None:
    from mlflow.environment_variables import MLFLOW_S3_ENDPOINT_URL, MLFLOW_S3_IGNORE_TLS

    url = MLFLOW_S3_ENDPOINT_URL.get()
    return s3.Endpoint(url, not MLFLOW_S3_IGNORE_TLS.get()) if url else None


@contextmanager
def fetched(uri: str, server: str | None) -> Iterator[str]:
    """A local folder with these artifacts, during the block. Raises FileNotFoundError if there are
    none."""
    if folder := local_folder(uri):
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"{folder}: not found")
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="vistaray-") as scratch:
        if storage.is_s3(uri):
            storage.download_folder(uri, scratch, _endpoint())
            yield scratch
        else:
            yield _download(uri, scratch, server)


def _download(uri: str, target: str, server: str | None) -> str:
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    try:
        return download_artifacts(uri, dst_path=target, tracking_uri=server, registry_uri=server)
    except MlflowException as error:
        message = storage.redacted(f"MLflow cannot fetch {uri}: {error.message}")
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            raise FileNotFoundError(message) from None
        raise TrackingError(message, error.error_code) from None
