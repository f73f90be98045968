"""Registered models: saving one for MLflow, its versions and aliases, and finding one by URI."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.inference.saved import read_bundle, write_bundle
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.registry import artifacts
from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.registry.tracking import Run, Tracker
from vistaray.pipelines.runtime.release import PACKAGE

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

NAME = r"[\w. -]+"
# What loading and predicting import. Ray is not among them.
SERVING_PACKAGES = (
    "cyclopts",
    "mlflow",
    "numpy",
    "pandas",
    "pillow",
    "pillow-heif",
    "pyarrow",
    "rich",
    "safetensors",
    "sentencex",
    "timm",
    "tokenizers",
    "torch",
    "torchvision",
    "transformers",
    "urllib3",
)


def save_model(bundle: Bundle, folder: str) -> None:
    """An MLflow pyfunc that carries its own code and every weight."""
    import mlflow.pyfunc

    from vistaray.pipelines.inference import serving

    mlflow.pyfunc.save_model(
        folder,
        loader_module=serving.__name__,
        code_paths=[str(PACKAGE)],
        signature=serving.signature(bundle),
        pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in SERVING_PACKAGES],
    )
    write_bundle(bundle, folder)


def _versions(client: "MlflowClient", name: str) -> list["ModelVersion"]:
    return list(client.search_model_versions(f"name = '{name}'"))


def register(run: Run, folder: str, name: str, tags: dict[str, str]) -> tuple[str, str]:
    """Returns the version and its alias. Only a name's first version becomes champion."""
    run.log_folder(folder, "model")
    with run.tracker.client() as client:
        earlier = _versions(client, name)
        if not earlier and not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        mine = next((found for found in earlier if found.run_id == run.id), None)  # from a retry
        source = f"{client.get_run(run.id).info.artifact_uri}/model"
        mine = mine or client.create_model_version(name, source, run.id, tags)
        first = int(mine.version) == min(int(found.version) for found in _versions(client, name))
        alias = "champion" if first else "challenger"
        # A retry must not undo a promotion that has happened since.
        if not (first and "champion" in client.get_registered_model(name).aliases):
            client.set_registered_model_alias(name, alias, mine.version)
    return str(mine.version), alias


@contextmanager
def _looking_up(uri: str, tracker: Tracker) -> Iterator["MlflowClient"]:
    hint = "Check the name, and --storage or MLFLOW_TRACKING_URI."
    if not tracker.exists():
        raise InputError(f"{uri} is not there: {tracker.store} holds no models. {hint}")
    try:
        with tracker.client(write=False) as client:
            yield client
    except TrackingError as error:
        if error.not_found:
            raise InputError(f"{uri} is not there. {error} {hint}") from None
        raise


def find_version(uri: str, tracker: Tracker) -> "ModelVersion":
    """The registered version behind `models:/NAME/3`, `models:/NAME@alias` or `runs:/ID/model`."""
    if aliased := re.fullmatch(rf"models:/({NAME})@([\w-]+)", uri):
        with _looking_up(uri, tracker) as client:
            return client.get_model_version_by_alias(aliased[1], aliased[2])
    if numbered := re.fullmatch(rf"models:/({NAME})/(\d+)", uri):
        with _looking_up(uri, tracker) as client:
            return client.get_model_version(numbered[1], numbered[2])
    if latest := re.fullmatch(rf"models:/({NAME})/latest", uri):
        condition = f"name = '{latest[1]}'"
    elif run := re.fullmatch(r"runs:/(\w+)(?:/model/?)?", uri):
        condition = f"run_id = '{run[1]}'"
    else:
        raise InputError(
            f"{uri} is not a registered model. Write models:/NAME/3 or models:/NAME@champion."
        )
    with _looking_up(uri, tracker) as client:
        found = client.search_model_versions(condition)
    if not found:
        raise InputError(f"{uri} has no registered version.")
    return max(found, key=lambda candidate: int(candidate.version))


@contextmanager
def model_folder(model: str | os.PathLike[str], store: str) -> Iterator[str]:
    """A local folder that holds the model, for as long as the block runs."""
    source = os.fspath(model)
    with ExitStack() as stack:
        if source.startswith(("models:", "runs:")):
            tracker = Tracker(store)
            location = str(find_version(source, tracker).source)
            try:
                folder = stack.enter_context(artifacts.fetched(location, tracker.server))
            except FileNotFoundError as error:
                raise InputError(
                    f"{source} is registered, but its files are missing. {error}"
                ) from None
        else:
            path = storage.absolute(source)
            if not storage.is_s3(path) and not os.path.isdir(path):
                raise InputError(
                    f"{source} is not a folder. A registered model is written "
                    "models:/NAME@champion."
                )
            folder = stack.enter_context(storage.local(path))
        yield folder


def load_bundle(model: str | os.PathLike[str], store: str) -> Bundle:
    with model_folder(model, store) as folder:
        return read_bundle(folder)


def _aliases(client: "MlflowClient", name: str) -> dict[str, str]:
    aliases = client.get_registered_model(name).aliases
    return {alias: str(number) for alias, number in aliases.items()}


def champion_of(name: str, tracker: Tracker) -> str | None:
    with tracker.client(write=False) as client:
        return _aliases(client, name).get("champion")


def make_champion(name: str, number: str, tracker: Tracker, expected: str | None) -> None:
    """Make a version champion, if the champion is still the version `expected` (None if there was
    none). The one it replaces becomes `previous`, for rolling back."""
    with tracker.client() as client:
        aliases = _aliases(client, name)
        champion = aliases.get("champion")
        if champion != expected:
            raise VistarayError(
                f"The champion of {name} changed from version {expected} to version {champion} "
                "while this command ran, so nothing was promoted. Run it again."
            )
        if champion not in (None, number):
            client.set_registered_model_alias(name, "previous", champion)
        client.set_registered_model_alias(name, "champion", number)
        if aliases.get("challenger") == number:
            client.delete_registered_model_alias(name, "challenger")
