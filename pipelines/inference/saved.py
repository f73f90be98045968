"""A whole model as a folder: safetensors and JSON, which load offline on a CPU."""

import dataclasses
import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.specs import PhotoSpec, TextSpec
from vistaray.models.errors import InputError
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.storage.tensors import save_tensors

FORMAT = 1
MANIFEST = "vistaray.json"


def write_bundle(bundle: Bundle, folder: str) -> None:
    encoders: dict[str, Frozen] = {
        f"text{number}": frozen for number, frozen in enumerate(bundle.text_encoders)
    }
    if bundle.backbone:
        encoders["backbone"] = bundle.backbone
    files = {name: frozen.weights for name, frozen in encoders.items()}
    files |= {"network": bundle.weights, "seen": {"rows": bundle.seen}}
    for name, arrays in files.items():
        save_tensors(arrays, f"{folder}/{name}.safetensors")
    manifest = {
        "format": FORMAT,
        "model": bundle.config.model,
        "config": dataclasses.asdict(bundle.config),
        "shape": dataclasses.asdict(bundle.shape),
        "vocabulary": bundle.vocabulary,
        "encoders": {name: dataclasses.asdict(frozen.spec) for name, frozen in encoders.items()},
    }
    Path(folder, MANIFEST).write_text(json.dumps(manifest))


def read_bundle(folder: str) -> Bundle:
    try:
        manifest = json.loads(Path(folder, MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(f"{folder} was saved by a later vistaray. Upgrade to load it.")
        names = (*manifest["encoders"], "network", "seen")
        files = {name: load_file(f"{folder}/{name}.safetensors") for name in names}
    except (OSError, json.JSONDecodeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole vistaray model: {error}") from None
    recipe = recipe_named(manifest["model"])
    specs = manifest["encoders"]
    backbone = None
    if "backbone" in specs:
        backbone = Frozen(PhotoSpec(**specs.pop("backbone")), files["backbone"])
    return Bundle(
        config=recipe.config_type(**recipe.upgraded_settings(manifest["config"])),
        shape=recipe.shape(manifest["shape"]),
        backbone=backbone,
        seen=files["seen"]["rows"],
        text_encoders=[Frozen(TextSpec(**spec), files[name]) for name, spec in specs.items()],
        vocabulary=manifest["vocabulary"],
        weights=files["network"],
    )
