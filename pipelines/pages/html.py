"""Templates and inline pictures. Everything is escaped, and the pages run no script."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from vistaray.pipelines import storage
from vistaray.pipelines.inputs import photos

JPEG_QUALITY = 80
# A heat map's veil, as red, green, blue and opacity, over the least and the most weight.
VEILED = np.array([6, 10, 40, 215])
CLEAR = np.array([90, 70, 0, 0])
CONTRAST = 3  # a power that keeps all but the highest weights veiled
LEAST_WEIGHT = 1e-30  # so that a logarithm is finite
LEAST_SPREAD = 1e-12  # for a map whose weights are all the same


@dataclass(frozen=True)
class Thumbnail:
    uri: str
    ratio: float


def _data_uri(image: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=JPEG_QUALITY)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnail(address: str, size: int, allow_private: bool) -> Thumbnail | None:
    """None if there is no picture to show, as for a ready-made feature."""
    try:
        image = photos.upright(photos.fetch(address, allow_private), size)
    except photos.UnreadableError:
        return None
    image.thumbnail((size, size))
    image.info.clear()  # comments and location stay out of a page that gets passed around
    return Thumbnail(_data_uri(image, "jpeg"), round(image.width / image.height, 4))


def file_name(address: str) -> str:
    return storage.redacted(address).rpartition("/")[2]


def heat_map(weights: np.ndarray) -> str:
    """A veil over the photo, one pixel a region, that clears where the weight is high."""
    side = math.isqrt(len(weights))
    rows = side if side**2 == len(weights) else 1
    grid = np.log(weights + LEAST_WEIGHT).reshape(rows, -1)
    levels = (grid - grid.min()) / max(float(np.ptp(grid)), LEAST_SPREAD)
    pixels = VEILED + levels[..., None] ** CONTRAST * (CLEAR - VEILED)
    return _data_uri(Image.fromarray(pixels.astype(np.uint8)), "png")


def render(package: str, template: str, **values: Any) -> bytes:
    """The template is in `package`'s own `templates` folder, and may extend `base.html`."""
    pages = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    pages.filters["percent"] = lambda share: f"{share:.0%}"
    return pages.get_template(template).render(**values).encode(errors="replace")
