"""A served request as checked rows. Photos arrive as base64; no path or URL is ever opened."""

import base64
import binascii
import io
import re
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd
from PIL import Image

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs import cells, photos
from vistaray.pipelines.inputs.columns import NO_COLUMN, PHOTO_ROLES, plain
from vistaray.pipelines.inputs.tables import Reading, Row, stream_rows
from vistaray.pipelines.inputs.unmapped import holds_photos
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Predictor

MAX_ROWS = 1000
MAX_PHOTO_BYTES = 100_000_000  # in a whole request
# A pixel takes up to 12 bytes while it is decoded, and a small file can hold very many. This is
# enough for a phone's largest picture in a format that cannot be decoded at reduced scale.
MAX_PIXELS = 50_000_000  # in a whole request
# So many of each photo's are not counted: decoding them costs less than running the model does.
FREE_PIXELS = 250_000
# At any scale, a progressive JPEG's decoder holds all its coefficients: up to 6 bytes a pixel.
PROGRESSIVE_WEIGHT = 0.5


def field_names(bundle: Bundle) -> dict[str, list[str]]:
    """For each role that the model reads, the names that it goes by, the model's own first."""
    roles = bundle.recipe.roles
    found = {}
    for role in (roles.needed, *roles.more_inputs, "id"):
        ordinary = [role, *PHOTO_ROLES] if role in PHOTO_ROLES else [role]
        remembered = [bundle.columns[name] for name in ordinary if bundle.columns.get(name)]
        names = [name for name in remembered + ordinary if plain(name) != NO_COLUMN]
        found[role] = list(dict.fromkeys(names))
    return found


def as_frame(given: Any, needed: Sequence[str]) -> pd.DataFrame:
    """From a frame, columns, rows or one row. A bare value is taken for the model's main input,
    whose names are `needed`."""
    if isinstance(given, pd.DataFrame):
        return given
    if hasattr(given, "tolist"):  # an array or a series
        given = given.tolist()
    in_columns = isinstance(given, dict) and any(
        pd.api.types.is_list_like(given.get(name)) for name in needed
    )
    if not in_columns:
        items = given if isinstance(given, list) else [given]
        given = [item if isinstance(item, dict) else {needed[0]: item} for item in items]
    try:
        return pd.DataFrame(given, dtype=object)
    except ValueError:
        raise InputError(f"Each of {[*given]} needs one value a row.") from None


def _is_empty(cell: Any) -> bool:
    return len(cell) == 0 if hasattr(cell, "__len__") else bool(pd.isna(cell))


def _under_roles(frame: pd.DataFrame, names: dict[str, list[str]]) -> pd.DataFrame:
    """The model's fields under their roles' names, whichever of its names each row used."""
    merged: dict[str, list[Any]] = {}
    for role, choices in names.items():
        given = [name for choice in choices for name in frame if plain(name) == plain(choice)]
        if not given:
            continue
        merged[role] = []
        for number, values in enumerate(frame[given].itertuples(index=False), 1):
            filled = {n: v for n, v in zip(given, values, strict=True) if not _is_empty(v)}
            if len(filled) > 1 and all(plain(name) in PHOTO_ROLES for name in filled):
                raise InputError(f"Row {number} has both {' and '.join(filled)}. Send one.")
            merged[role].append(next(iter(filled.values()), None))
    return pd.DataFrame(merged, dtype=object)


def _decoded(cell: Any) -> tuple[bytes, ...]:
    if isinstance(cell, str):
        cell = re.sub(r"data:[\w/.+-]*;base64,", "", cell)
    items = cells.items(cell, re.compile("[|;,]").split)
    given = (item if isinstance(item, bytes) else cells.string(item) for item in items)
    return tuple(item if isinstance(item, bytes) else _from_base64(item) for item in given if item)


def _from_base64(text: str) -> bytes:
    without_header = text.rpartition(";base64,")[2]
    try:
        return base64.b64decode("".join(without_header.split()), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError(
            "is not base64. Send the file's bytes; paths and URLs are not opened"
        ) from None


def pixels_to_decode(photo: bytes, side: int) -> float:
    """From its header alone, for a model that looks at `side` pixels square."""
    try:
        image = Image.open(io.BytesIO(photo), formats=photos.FORMATS)
        whole = image.width * image.height
        if image.info.get("progressive"):
            return PROGRESSIVE_WEIGHT * whole
        image.draft(None, (side, side))
    except Exception:  # a ready-made feature, or a file that the decoder will refuse unread too
        return 0
    return image.width * image.height


def _check_photos(rows: Sequence[Row], predictor: Predictor, field: str) -> None:
    if sum(len(photo) for row in rows for photo in row.photos) > MAX_PHOTO_BYTES:
        raise InputError(f"{field}: the limit is {MAX_PHOTO_BYTES // 10**6} MB a request.")
    side = predictor.loader.decode.size
    pixels = 0.0
    for row in rows:
        for photo in predictor.photos_of(row):
            pixels += max(0, pixels_to_decode(photo, side) - FREE_PIXELS)
        if pixels > MAX_PIXELS:
            raise InputError(
                f"{row.where}: {field} brings the request to {pixels / 10**6:,.0f} megapixels; the "
                f"limit is {MAX_PIXELS // 10**6}. Send smaller or fewer photos, or JPEGs."
            )


def photo_field(bundle: Bundle) -> str:
    """What messages call the request's photos."""
    return "photo" if bundle.recipe.roles.needed == "photo" else "photos"


def _refuse_unread_photos(frame: pd.DataFrame, known: Collection[str], field: str) -> None:
    for name, column in frame.items():
        if name not in known and any(holds_photos(str(name), cell) for cell in column):
            raise InputError(
                f"The request has no field {field!r}, but seems to hold photos in {name!r}. "
                f"Send them as {field!r}, or leave {name!r} out."
            )


def request_rows(given: Any, predictor: Predictor) -> list[Row]:
    bundle = predictor.bundle
    roles = bundle.recipe.roles
    names = field_names(bundle)
    frame = as_frame(given, names[roles.needed])
    if len(frame) > MAX_ROWS:
        raise InputError(f"The request has {len(frame):,} rows; the limit is {MAX_ROWS:,}.")
    fields = _under_roles(frame, names)
    reads_photos = bundle.backbone is not None
    if reads_photos and photo_field(bundle) not in fields:
        known = [name for choices in names.values() for name in choices]
        _refuse_unread_photos(frame, known, photo_field(bundle))
    if roles.needed not in fields:
        raise InputError(f"The request has no field {names[roles.needed][0]!r}.")
    columns = roles.to_predict(Reading().for_model({}, reads_photos))
    rows = list(stream_rows(fields, columns, photos=_decoded))
    _check_photos(rows, predictor, photo_field(bundle))
    for row in rows:
        if roles.needed == "photo" and not row.photos:
            raise InputError(f"{row.where}: photo is empty.")
    return rows
