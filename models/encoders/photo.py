"""Photo features from any timm backbone: one vector for the photo, and one for each region."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vistaray.models.devices import gpu_precision, send
from vistaray.models.encoders.compiling import CompiledIfItPays
from vistaray.models.encoders.frozen import Frozen, WeightsUnset, feature_key, is_light, weights_of
from vistaray.models.encoders.specs import REGIONS, WHOLE, PhotoSpec
from vistaray.models.errors import InputError, suggest

# DINOv2 ships at 518 pixels, which costs thirteen times as much.
DINOV2_SIZE = 168
PIXELS_PER_BATCH = {"cpu": 8 * 168**2, "cuda": 256 * 168**2}


def _create(name: str, size: int | None, pretrained: bool) -> Any:
    import timm

    # Transformers fix their grid when they are built. Other families refuse the argument.
    if size:
        try:
            return timm.create_model(name, pretrained=pretrained, num_classes=0, img_size=size)
        except TypeError:
            pass
    return timm.create_model(name, pretrained=pretrained, num_classes=0)


def _features(model: Any, grid: Tensor, outputs: Sequence[str]) -> dict[str, Tensor]:
    """Both come from one `forward_features`. For VGG-16 they are fc7 and pool5."""
    found = {WHOLE: model.forward_head(grid, pre_logits=True)} if WHOLE in outputs else {}
    if grid.ndim == 3:
        found[REGIONS] = grid[:, getattr(model, "num_prefix_tokens", 0) :]
        if WHOLE in found:  # a class token and the mean patch know different things
            found[WHOLE] = torch.cat([found[WHOLE], found[REGIONS].mean(1)], 1)
    elif grid.shape[1] == model.num_features and getattr(model, "output_fmt", "") != "NHWC":
        found[REGIONS] = grid.flatten(2).mT
    else:
        found[REGIONS] = grid.flatten(1, 2)
    return {name: found[name] for name in outputs}


def download_backbone(
    name: str, size: int | None, half: bool = False, pretrained: bool = True
) -> Frozen[PhotoSpec]:
    import timm

    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise InputError(
            f"backbone {name!r} is not a timm model. {suggest(name, timm.list_models())}"
        )
    size = size or (DINOV2_SIZE if "dinov2" in name else None)
    try:
        with WeightsUnset() if pretrained else nullcontext():
            model = _create(name, size, pretrained).eval()
        settings = model.pretrained_cfg
        size = size or settings["input_size"][-1]
        with torch.inference_mode():
            grid = model.forward_features(torch.zeros(1, 3, size, size))
            probe = _features(model, grid, (WHOLE, REGIONS))
    except (OSError, RuntimeError, AssertionError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"backbone {name!r} cannot be loaded: {reason}") from None
    shapes = {output: list(value.shape[1:]) for output, value in probe.items()}
    identity = {key: settings[key] for key in ("architecture", "mean", "std")}
    identity |= {"size": size, "half": half and not is_light(model)}
    weights = weights_of(model)
    key = feature_key(weights, identity)
    return Frozen(PhotoSpec(name=name, key=key, shapes=shapes, **identity), weights)


def no_backbone(output: str, shape: Sequence[int]) -> Frozen[PhotoSpec]:
    """Stands in for the unknown network that made a user's `.npy` features."""
    key = "x".join(map(str, shape))
    return Frozen(PhotoSpec("ready-made", key, size=0, shapes={output: [*shape]}), {})


class PhotoEncoder:
    def __init__(
        self, frozen: Frozen[PhotoSpec], outputs: Sequence[str], device: torch.device
    ) -> None:
        self.spec = spec = frozen.spec
        self.outputs, self.device = outputs, device
        if not spec.size:
            return
        with WeightsUnset():
            self.model = _create(spec.architecture, spec.size, pretrained=False)
        # A power of two, so that it divides a chunk of photos.
        pixels = PIXELS_PER_BATCH[device.type] * (4 if is_light(self.model) else 1)
        self.batch = 2 ** round(math.log2(min(max(pixels / spec.size**2, 1), 256)))
        self.dtype = frozen.load_into(self.model, device)
        self.model.to(memory_format=torch.channels_last)
        self.trunk = self.model.forward_features
        if device.type == "cuda":
            self.trunk = CompiledIfItPays(self.trunk, self.batch)
        mean, std = (
            torch.tensor(values, device=device).view(3, 1, 1) for values in (spec.mean, spec.std)
        )
        self.scale, self.shift = 1 / (255 * std), -mean / std

    def __call__(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Float16 features for uint8 [size, size, 3] pixels. A float16 input is a feature
        already."""
        raw = [number for number, array in enumerate(inputs) if array.dtype == np.uint8]
        if len(raw) == len(inputs):
            return self._encode(inputs)
        (output,) = self.outputs
        features = list(inputs)
        if raw:
            for number, found in zip(
                raw, self._encode([inputs[n] for n in raw])[output], strict=True
            ):
                features[number] = found
        return {output: np.stack(features)}

    @torch.inference_mode()
    def _encode(self, pixels: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        grids = []
        with gpu_precision(self.device, self.dtype):
            # Results stay on a GPU until the end, so the next batch is stacked while it works.
            for start in range(0, len(pixels), self.batch):
                x = send(np.stack(pixels[start : start + self.batch]), self.device)
                x = torch.addcmul(self.shift, x.permute(0, 3, 1, 2), self.scale)
                grids.append(self.trunk(x.to(self.dtype)))
            # A head's time goes to reading its weights, so it takes all the batches at once.
            found = _features(self.model, torch.cat(grids), self.outputs)
        return {name: value.half().contiguous().cpu().numpy() for name, value in found.items()}
