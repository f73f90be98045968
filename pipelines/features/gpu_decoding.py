"""Leaving JPEGs for the GPUs to decode, where a trial shows that the CPUs would starve them."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import ExifTags, Image

from vistaray.models.devices import best_device, seconds
from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.jpeg import decode_jpegs
from vistaray.models.encoders.photo import PhotoEncoder
from vistaray.models.encoders.specs import WHOLE
from vistaray.models.sampling import spaced
from vistaray.pipelines.inputs import photos
from vistaray.pipelines.inputs.photos import Decoder, UnreadableError
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import note

FEWEST_PHOTOS = 50_000  # for a trial to be worth its seconds
TRIAL_PHOTOS = 128
MOST_PIXELS = 2_000_000  # Pillow skips most of a larger photo, and a GPU decodes it all
ALLOWED_DIFFERENCE = 2  # from Pillow's pixels, on average, in levels of 255
END_OF_JPEG = b"\xff\xd9"


def is_plain_jpeg(data: bytes) -> bool:
    """Whole, upright and in ordinary colours, judging by its first and last bytes."""
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # decoding it on the CPU will name the fault
        return False
    ordinary = image.mode == "RGB" and not image.info.keys() & {"icc_profile", "progressive"}
    small = image.width * image.height <= MOST_PIXELS
    return upright and ordinary and small and data.endswith(END_OF_JPEG)


def decode_on(
    device: torch.device, files: Sequence[bytes], decoder: Decoder
) -> list[np.ndarray | UnreadableError]:
    try:
        return [*decode_jpegs(files, decoder.size, device)]
    except RuntimeError:
        return photos.each(decoder, files)


def trial(addresses: Sequence[str], backbone: Frozen, cores: float, allow_private: bool) -> bool:
    """Whether this device decodes and encodes these photos sooner than `cores` CPUs decode them,
    and gets the same pixels."""
    fetched = photos.each(lambda address: photos.fetch(address, allow_private), addresses)
    files = [data for data in fetched if isinstance(data, bytes) and is_plain_jpeg(data)]
    if len(files) <= len(addresses) / 2:  # the CPUs would have most of the work anyway
        return False
    device = best_device()
    decoder = Decoder(backbone.spec.size, None)
    try:
        pixels = decode_jpegs(files, decoder.size, device)
        expected = np.stack([decoder(file) for file in files])
    except (RuntimeError, OSError, UnreadableError):  # a damaged file, or no nvJPEG for this card
        return False
    if np.abs(pixels - expected.astype(int)).mean() > ALLOWED_DIFFERENCE:
        return False
    encoder = PhotoEncoder(backbone, [WHOLE], device)
    on_card = seconds(lambda: encoder([*decode_jpegs(files, decoder.size, device)]))
    on_one_core = seconds(lambda: [decoder(file) for file in files])
    return on_card < on_one_core / cores


def gpus_win(
    cluster: Cluster, addresses: Sequence[str], backbone: Frozen, allow_private: bool
) -> bool:
    if len(addresses) < FEWEST_PHOTOS or not backbone.spec.size:
        return False
    capacity = cluster.start()
    if not capacity.gpus:
        return False
    import ray

    note("Waiting for a GPU, to try whether it decodes these photos sooner than the CPUs.")
    sample = spaced(addresses, TRIAL_PHOTOS)
    task = ray.remote(num_gpus=1, num_cpus=0)(trial)
    return ray.get(task.remote(sample, backbone, capacity.cpus / capacity.gpus, allow_private))
