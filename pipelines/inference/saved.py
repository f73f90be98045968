"""A whole model as a folder: safetensors and JSON, which load offline on a CPU."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from vistaray.models.config import Config
from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.specs import PhotoSpec, TextSpec
from vistaray.models.errors import InputError
from vistaray.pipelines.inputs.likeness import Memory
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.runtime.release import VERSION
from vistaray.pipelines.storage.tensors import save_tensors

# Format 1 has no "release" or "columns", and of its training rows it holds only their identities.
FORMAT = 2
MANIFEST = "vistaray.json"
MEMORY = "seen"  # the stem of the file that holds it
SettingsT = TypeVar("SettingsT", bound=Config | PhotoSpec | TextSpec)


def write_bundle(bundle: Bundle, folder: str) -> None:
    encoders: dict[str, Frozen] = {
        f"text{number}": frozen for number, frozen in enumerate(bundle.text_encoders)
    }
    if bundle.backbone:
        encoders["backbone"] = bundle.backbone
    files = {name: frozen.weights for name, frozen in encoders.items()}
    files |= {"network": bundle.weights, MEMORY: vars(bundle.memory)}
    for name, arrays in files.items():
        save_tensors(arrays, f"{folder}/{name}.safetensors")
    manifest = {
        "format": FORMAT,
        "release": VERSION,
        "model": bundle.config.model,
        "config": dataclasses.asdict(bundle.config),
        "shape": dataclasses.asdict(bundle.shape),
        "columns": bundle.columns,
        "vocabulary": bundle.vocabulary,
        "encoders": {name: dataclasses.asdict(frozen.spec) for name, frozen in encoders.items()},
    }
    Path(folder, MANIFEST).write_text(json.dumps(manifest))


def _exactly(kind: type[SettingsT], saved: Mapping[str, Any]) -> SettingsT:
    """No setting takes today's default, and none is dropped: either could change the answers."""
    names = {field.name for field in dataclasses.fields(kind)}
    if missing := sorted(names - saved.keys()):
        raise ValueError(f"it lacks the setting {missing[0]!r}")
    if unknown := sorted(saved.keys() - names):
        raise ValueError(f"it has a setting {unknown[0]!r}, which this vistaray does not know")
    return kind(**saved)


def _config(manifest: Mapping[str, Any]) -> Config:
    recipe = recipe_named(manifest["model"])
    settings = manifest["config"]
    if manifest.get("release") != VERSION:
        settings = recipe.upgraded_settings(settings)
    settings = {  # JSON has no tuples
        name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
    }
    return _exactly(recipe.config_type, settings)


def _photo_spec(saved: Mapping[str, Any]) -> PhotoSpec:
    if saved["size"]:
        return _exactly(PhotoSpec, saved)
    return PhotoSpec(**saved)  # of ready-made features, which no setting of an encoder affects


def _memory(arrays: Mapping[str, np.ndarray], saved_format: int) -> Memory:
    if saved_format == 1:
        return Memory(identities=arrays["rows"])
    return Memory(arrays["telling"], arrays["common"], arrays["identities"])


def _read(folder: str) -> Bundle:
    def arrays(name: str) -> dict[str, np.ndarray]:
        return load_file(f"{folder}/{name}.safetensors")

    manifest = json.loads(Path(folder, MANIFEST).read_bytes())
    if manifest["format"] > FORMAT:
        raise InputError(f"{folder} was saved by a later vistaray. Upgrade to load it.")
    specs = manifest["encoders"]
    backbone = None
    if "backbone" in specs:
        backbone = Frozen(_photo_spec(specs.pop("backbone")), arrays("backbone"))
    text_encoders = [Frozen(_exactly(TextSpec, spec), arrays(name)) for name, spec in specs.items()]
    return Bundle(
        config=_config(manifest),
        shape=recipe_named(manifest["model"]).shape(manifest["shape"]),
        backbone=backbone,
        memory=_memory(arrays(MEMORY), manifest["format"]),
        text_encoders=text_encoders,
        vocabulary=manifest["vocabulary"],
        weights=arrays("network"),
        columns=manifest["columns"] if manifest["format"] > 1 else {},
    )


def read_bundle(folder: str) -> Bundle:
    try:
        return _read(folder)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{folder} is not a whole vistaray model: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole vistaray model: {error}.") from None
