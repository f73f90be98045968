"""What the Python API loses by leaving its caller's allocator alone.

The same encoders run in a process that is tuned as the command's is, and in one that is not.
Weights and pixels are random. A time is the least CPU time of several calls, on one thread.
"""

import time

import numpy as np
import torch

from benchmarks.harness import Setting, side
from vistaray.models.config import DINOV2_SMALL, MOBILENET, VGG16
from vistaray.models.devices import CPU
from vistaray.models.encoders.photo import PhotoEncoder, download_backbone
from vistaray.models.encoders.specs import WHOLE

PHOTOS = {DINOV2_SMALL: 16, MOBILENET: 64, VGG16: 8}  # two batches of each
CALLS = 5


def _ms_a_photo(name: str) -> dict[int, float]:
    """For one photo alone, and for many."""
    torch.set_num_threads(1)
    encoder = PhotoEncoder(download_backbone(name, None, pretrained=False), [WHOLE], CPU)
    size = encoder.spec.size
    photo = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    found = {}
    for count in (1, PHOTOS[name]):
        seconds = []
        for _ in range(CALLS):
            started = time.process_time()
            encoder([photo] * count)
            seconds.append(time.process_time() - started)
        found[count] = 1000 * min(seconds) / count
    return found


def run(setting: Setting | None = None) -> None:
    for name in PHOTOS:
        caller = side(_ms_a_photo, name, as_caller=True).value
        tuned = side(_ms_a_photo, name).value
        for count in tuned:
            print(
                f"{name}, {count} at once: {caller[count]:.1f} ms a photo in a caller's process, "
                f"{tuned[count]:.1f} ms in our own, {caller[count] / tuned[count] - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    run()
