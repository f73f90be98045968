"""Photo features from any timm backbone: one vector for the photo, and one for each region."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vistaray.models.devices import send
from vistaray.models.encoders.checked import CheckedEncoder
from vistaray.models.encoders.compiling import CompiledIfItPays
from vistaray.models.encoders.frozen import Frozen, WeightsUnset, feature_key, is_light, weights_of
from vistaray.models.encoders.specs import REGIONS, WHOLE, PhotoSpec
from vistaray.models.errors import InputError, VistarayError, suggest

# DINOv2 ships at 518 pixels, which costs thirteen times as much.
DINOV2_SIZE = 168
# A CPU's batch fits its cache. A card's is half a chunk of photos, so that the host stacks and
# sends one batch while the card works on the one before.
PIXELS_PER_BATCH = {"cpu": 8 * DINOV2_SIZE**2, "cuda": 128 * DINOV2_SIZE**2}
LIGHT_BATCH_FACTOR = 4  # a light network's time goes to calls, so it takes more photos in each
LARGEST_BATCH = 256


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
    identity["size"] = size
    identity["half"] = half and not is_light(model)
    weights = weights_of(model)
    key = feature_key(weights, identity)
    return Frozen(PhotoSpec(name=name, key=key, shapes=shapes, **identity), weights)


def no_backbone(output: str, shape: Sequence[int]) -> Frozen[PhotoSpec]:
    """Stands in for the unknown network that made a user's `.npy` features."""
    key = "x".join(map(str, shape))
    return Frozen(PhotoSpec("ready-made", key, size=0, shapes={output: [*shape]}), {})


def _batch_size(model: Any, size: int, device: torch.device) -> int:
    """A power of two, so that it divides a chunk of photos."""
    photos = PIXELS_PER_BATCH[device.type] / size**2
    if is_light(model):
        photos *= LIGHT_BATCH_FACTOR
    photos = min(max(photos, 1), LARGEST_BATCH)
    return 2 ** round(math.log2(photos))


class PhotoEncoder(CheckedEncoder[np.ndarray]):
    spec: PhotoSpec
    kind_of_input = "photo"
    to_save_memory = "Lower the setting image_size, or choose a smaller backbone."

    def __init__(
        self,
        frozen: Frozen[PhotoSpec],
        outputs: Sequence[str],
        device: torch.device,
        allow_half: bool = True,
    ) -> None:
        self.frozen = frozen
        self.spec = spec = frozen.spec
        self.outputs = outputs
        self.device = device
        if not spec.size:  # its features come ready-made
            return
        with WeightsUnset():
            self.model = _create(spec.architecture, spec.size, pretrained=False)
        self.batch = _batch_size(self.model, spec.size, device)
        with self._loading():
            self.dtype = frozen.load_into(self.model, device, allow_half)
            self.model.to(memory_format=torch.channels_last)
        self.trunk = self.model.forward_features
        if device.type == "cuda":
            self.trunk = CompiledIfItPays(self.trunk, self.batch)
        # (pixels / 255 - mean) / std, as one product and one sum.
        mean = torch.tensor(spec.mean, device=device).view(3, 1, 1)
        std = torch.tensor(spec.std, device=device).view(3, 1, 1)
        self.scale = 1 / (255 * std)
        self.shift = -mean / std

    def __call__(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Float16 features for uint8 [size, size, 3] pixels. A float16 input is a feature
        already."""
        places = [place for place, array in enumerate(inputs) if array.dtype == np.uint8]
        if len(places) == len(inputs):
            return self._encode(inputs)
        (output,) = self.outputs
        features = list(inputs)
        if places:
            encoded = self._encode([inputs[place] for place in places])[output]
            for place, feature in zip(places, encoded, strict=True):
                features[place] = feature
        stacked = np.stack(features)
        if not np.isfinite(stacked).all():
            raise VistarayError("A ready-made feature holds values that are not finite.")
        return {output: stacked}

    def _forward(self, inputs: Sequence[np.ndarray]) -> dict[str, Tensor]:
        grids = []
        # Results stay on a GPU until the end, so the next batch is stacked while it works.
        for start in range(0, len(inputs), self.batch):
            pixels = send(np.stack(inputs[start : start + self.batch]), self.device)
            normalised = torch.addcmul(self.shift, pixels.permute(0, 3, 1, 2), self.scale)
            grids.append(self.trunk(normalised.to(self.dtype)))
        # A head's time goes to reading its weights, so it takes all the batches at once.
        return _features(self.model, torch.cat(grids), self.outputs)

    def _float32_copy(self) -> "PhotoEncoder":
        return PhotoEncoder(self.frozen, self.outputs, self.device, allow_half=False)
