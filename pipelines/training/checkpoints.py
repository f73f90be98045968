"""A run's state in one file, replaced atomically, so there is always one whole checkpoint."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.storage.tensors import save_tensors

# In format 1, VistaNet's heads are apart. Its network and task convert them as they load.
FORMAT = 2
Tensors = dict[str, torch.Tensor]


@dataclass
class State:
    """All that the loop knows besides tensors. Batches and dropout follow from `step`."""

    step: int = 0
    loss: float = 0.0  # summed over this epoch so far
    history: list[dict[str, float]] = field(default_factory=list)  # an entry an epoch
    best_epoch: int = 0
    finished: bool = False


def _path(folder: str) -> str:
    return f"{folder}/checkpoint.safetensors"


def save(folder: str, state: State, **groups: Tensors) -> None:
    arrays = {
        f"{group}/{name}": tensor.cpu().numpy()
        for group, tensors in groups.items()
        for name, tensor in tensors.items()
    }
    with storage.publishing(_path(folder)) as draft:
        save_tensors(arrays, draft, dataclasses.asdict(state) | {"format": FORMAT})


def load(folder: str) -> tuple[State, dict[str, Tensors]]:
    """A fresh state and no tensors if there is no checkpoint."""
    groups: dict[str, Tensors] = {}
    if not storage.is_file(_path(folder)):
        return State(), groups
    try:
        with storage.local(_path(folder)) as copy, safe_open(copy, "numpy") as file:
            state: dict[str, Any] = json.loads(file.metadata()["state"])
            for key in file.keys():  # noqa: SIM118 (not a dict)
                group, name = key.split("/", 1)
                array = np.asarray(file.get_tensor(key))
                groups.setdefault(group, {})[name] = torch.from_numpy(array)
    except SafetensorError:
        raise VistarayError(f"{_path(folder)} is damaged. Start over with --fresh.") from None
    if state.pop("format") > FORMAT:
        raise VistarayError(
            f"{_path(folder)} was saved by a later vistaray. Upgrade, or start over with --fresh."
        )
    return State(**state), groups
