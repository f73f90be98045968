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


@dataclass(frozen=True)
class Thumbnail:
    uri: str
    ratio: float


def _data_uri(image: Image.Image, kind: str) -> str:
    image.save(buffer := io.BytesIO(), kind, quality=80)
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
    grid = np.log(weights + 1e-30).reshape(side if side**2 == len(weights) else 1, -1)
    level = ((grid - grid.min()) / max(float(np.ptp(grid)), 1e-12))[..., None] ** 3
    dark, bright = np.array([6, 10, 40, 215]), np.array([90, 70, 0, 0])
    return _data_uri(Image.fromarray((dark + level * (bright - dark)).astype(np.uint8)), "png")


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
