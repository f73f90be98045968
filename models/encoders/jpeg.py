"""Decoding a batch of JPEGs with TorchCodec, which uses nvJPEG on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

# Pillow decodes at a half, a quarter or an eighth, and resizes from there.
PILLOW_REDUCTIONS = (2, 4, 8)


def decode_jpegs(files: Sequence[bytes], size: int, device: torch.device) -> np.ndarray:
    """Uint8 [files, size, size, 3]. One damaged file may fail them all, with a RuntimeError."""
    from torchcodec.decoders import decode_jpeg

    squares = []
    for image in decode_jpeg(list(files), device=device):
        shorter_side = min(image.shape[1:])
        scale = max((n for n in PILLOW_REDUCTIONS if n * size <= shorter_side), default=1)
        reduced = F.avg_pool2d(image[None].float(), scale, ceil_mode=True)
        squares.append(F.interpolate(reduced, (size, size), mode="bicubic", antialias=True))
    pixels = torch.cat(squares).round_().clamp_(0, 255).byte()
    return pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()
