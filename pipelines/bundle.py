"""A whole model as a folder: safetensors and JSON, which load offline on a CPU."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from vistaray.models.dman import embedders
from vistaray.models.dman.config import DmanConfig
from vistaray.models.encoders.frozen import Frozen
from vistaray.models.errors import InputError
from vistaray.models.vistanet import data
from vistaray.models.vistanet.config import VistaNetConfig

FORMAT = 1
MANIFEST = "vistaray.json"
KINDS = {"vistanet": (VistaNetConfig, data.Shape), "dman": (DmanConfig, embedders.Shape)}


@dataclass
class Bundle:
    config: Any
    shape: Any
    backbone: Frozen | None
    seen: np.ndarray  # identities of the rows that training or validation saw
    text_encoders: list[Frozen] = field(default_factory=list)
    vocabulary: list[str] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    def save(self, folder: str) -> None:
        encoders = {f"text{number}": frozen for number, frozen in enumerate(self.text_encoders)}
        if self.backbone:
            encoders["backbone"] = self.backbone
        files = {name: frozen.weights for name, frozen in encoders.items()}
        for name, arrays in (
            files | {"network": self.weights, "seen": {"rows": self.seen}}
        ).items():
            save_tensors(arrays, f"{folder}/{name}.safetensors")
        manifest = {
            "format": FORMAT,
            "model": self.config.model,
            "config": dataclasses.asdict(self.config),
            "shape": dataclasses.asdict(self.shape),
            "vocabulary": self.vocabulary,
            "encoders": {name: frozen.spec for name, frozen in encoders.items()},
        }
        Path(folder, MANIFEST).write_text(json.dumps(manifest))

    @classmethod
    def load(cls, folder: str) -> "Bundle":
        try:
            manifest = json.loads(Path(folder, MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise InputError(f"{folder} was saved by a later vistaray. Upgrade to load it.")
            names = (*manifest["encoders"], "network", "seen")
            files = {name: load_file(f"{folder}/{name}.safetensors") for name in names}
        except (OSError, json.JSONDecodeError, SafetensorError) as error:
            raise InputError(f"{folder} is not a whole vistaray model: {error}") from None
        encoders = {name: Frozen(spec, files[name]) for name, spec in manifest["encoders"].items()}
        config, shape = KINDS[manifest["model"]]
        return cls(
            config=config(**manifest["config"]),
            shape=shape(**manifest["shape"]),
            backbone=encoders.pop("backbone", None),
            seen=files["seen"]["rows"],
            text_encoders=list(encoders.values()),
            vocabulary=manifest["vocabulary"],
            weights=files["network"],
        )


def save_tensors(arrays: dict[str, np.ndarray], path: str, metadata: Any = None) -> None:
    """As an ordinary file: readable as the umask allows, and with an OSError for a full disk."""
    Path(path).touch()
    mode = os.stat(path).st_mode
    try:
        contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        save_file(contiguous, path, metadata and {"state": json.dumps(metadata)})
    except SafetensorError as error:
        code = int(str(error).rpartition("os error ")[2].split(")")[0])
        raise OSError(code, os.strerror(code), path) from None
    os.chmod(path, mode)
