"""A pretrained encoder as plain data, which can be sent to workers and saved inside a model."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from vistaray.models.devices import CPU, half_type, keep_freed_memory, send
from vistaray.models.kernels.linear import AVAILABLE, FrozenLinear
from vistaray.models.kernels.winograd import WinogradConv


@dataclass(frozen=True)
class Frozen:
    spec: dict[str, Any]  # JSON: how to rebuild the encoder and prepare its input
    weights: dict[str, np.ndarray]

    @classmethod
    def of(cls, module: nn.Module, spec: dict[str, Any], identity: dict[str, Any]) -> "Frozen":
        """`spec["key"]` names the features: it covers the weights and `identity`."""
        weights = {name: value.contiguous().numpy() for name, value in module.state_dict().items()}
        hasher = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        for name in sorted(weights):
            hasher.update(weights[name].reshape(-1).data)
        return cls(spec | identity | {"key": hasher.hexdigest()[:16]}, weights)

    def load_into(self, module: nn.Module, device: torch.device) -> torch.dtype:
        """Ready a module for inference, and return the precision that it should compute in:
        under autocast on a GPU, and with weights of that type on a CPU."""
        keep_freed_memory()
        tensors = {name: send(array, CPU) for name, array in self.weights.items()}
        module.load_state_dict(tensors, assign=True)
        module.eval().requires_grad_(False).to(device)
        dtype = half_type(device) if device.type == "cuda" or self.spec["half"] else torch.float32
        if device.type == "cpu" and AVAILABLE:
            _use_kernels(module.to(dtype))
        return dtype


def _use_kernels(module: nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, FrozenLinear(child))
        elif isinstance(child, nn.Conv2d) and WinogradConv.suits(child):
            setattr(module, name, WinogradConv(child))
        else:
            _use_kernels(child)
