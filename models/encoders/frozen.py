"""A pretrained encoder as plain data, which can be sent to workers and saved inside a model."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from vistaray.models.devices import half_type
from vistaray.models.encoders.specs import PhotoSpec, TextSpec
from vistaray.models.kernels.inference import ready_for_inference

LIGHT_WEIGHTS = 10**7  # MobileNetV3 has up to 5 million, and DINOv2-small 22 million


def is_light(module: nn.Module) -> bool:
    """A network such as MobileNet, whose time goes to calls more than to products. Half precision
    would save it little, and bfloat16 turns its features to a cosine of 0.99."""
    return sum(weight.numel() for weight in module.parameters()) < LIGHT_WEIGHTS


class WeightsUnset(TorchFunctionMode):
    """Build a module without drawing the random weights that loading will replace."""

    IN_PLACE = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in self.IN_PLACE:
            return args[0] if args else kwargs["tensor"]
        if name in ("rand", "randn"):
            return torch.zeros(*args, **{key: kwargs[key] for key in kwargs if key != "generator"})
        if name == "empty_like":  # `trunc_normal_` draws into such tensors until they are in range
            return torch.zeros_like(*args, **kwargs)
        return func(*args, **kwargs)


SpecT = TypeVar("SpecT", PhotoSpec, TextSpec)


def weights_of(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: value.contiguous().numpy() for name, value in module.state_dict().items()}


def feature_key(weights: dict[str, np.ndarray], preprocessing: dict[str, Any]) -> str:
    """A name for an encoder's features, which changes with anything that changes them."""
    hasher = hashlib.sha256(json.dumps(preprocessing, sort_keys=True).encode())
    for name in sorted(weights):
        hasher.update(weights[name].reshape(-1).data)
    return hasher.hexdigest()[:16]


@dataclass(frozen=True)
class Frozen(Generic[SpecT]):
    spec: SpecT
    weights: dict[str, np.ndarray]

    def load_into(
        self, module: nn.Module, device: torch.device, allow_half: bool = True
    ) -> torch.dtype:
        """Ready a module for inference, and return the precision that it should compute in:
        under autocast on a GPU, and with weights of that type on a CPU."""
        # Nothing writes to these, so actors can share the read-only ones in Ray's object store.
        # `from_numpy` would warn about those.
        tensors = {name: torch.from_dlpack(array) for name, array in self.weights.items()}
        module.load_state_dict(tensors, assign=True)
        module.eval().requires_grad_(False).to(device)
        wants_half = device.type == "cuda" or self.spec.half
        half = allow_half and wants_half and not is_light(module)
        dtype = half_type(device) if half else torch.float32
        ready_for_inference(module, device, dtype)
        if device.type == "cuda":
            _cast_products(module, dtype)
        return dtype


def _cast_products(module: nn.Module, dtype: torch.dtype) -> None:
    """Autocast would cast these weights again in every call. Norms and sums stay in float32."""
    for layer in module.modules():
        if type(layer) in (nn.Linear, nn.Conv2d):
            layer.to(dtype)
