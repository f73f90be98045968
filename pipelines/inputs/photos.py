"""From a photo's address to upright RGB pixels, or to the reason why there are none."""

import errno
import io
import os
import re
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps

from vistaray.models.encoders.specs import PhotoSpec
from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import web
from vistaray.pipelines.storage.outages import Service, TemporaryError, in_threads

MAX_BYTES = 100_000_000
MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
NPY_MAGIC = b"\x93NUMPY"
NOT_FOUND = "not found"
# What a mounted file system or this machine says when the fault is its own, and not the file's.
TEMPORARY_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EAGAIN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
)
T = TypeVar("T")

_disk = Service("the disk")

pillow_heif.register_heif_opener()


class UnreadableError(Exception):
    """One photo is missing, forbidden or bad. The message is the reason."""

    @property
    def missing(self) -> bool:
        return says_missing(str(self))


def says_missing(reason: str) -> bool:
    return reason.startswith(NOT_FOUND)


def _reason(error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return f"{NOT_FOUND} ({reason})" if reason.startswith("HTTP") else NOT_FOUND
    return storage.redacted(reason)


def is_url(address: str) -> bool:
    return address.lower().startswith(("https://", "http://"))


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise UnreadableError(f"over the limit of {MAX_BYTES // 10**6} MB")


def _reach(address: str, on_web: Callable[[], T], in_storage: Callable[[], T]) -> T:
    """Run whichever of the two fits the address. A fault of the photo's is an UnreadableError."""

    def on_disk() -> T:
        try:
            return in_storage()
        except OSError as error:
            if error.errno in TEMPORARY_ERRNOS:
                raise TemporaryError(f"{address}: {error.strerror}") from None
            raise

    try:
        if is_url(address):
            return on_web()
        if storage.is_s3(address):
            return in_storage()
        if scheme := re.match(r"[A-Za-z][\w+.-]*://", address):
            raise UnreadableError(
                f"{scheme[0]} is unsupported: give a path, or an s3:// or https:// address"
            )
        return _disk.call(on_disk)
    except VistarayError:
        raise
    except (OSError, ValueError) as error:
        raise UnreadableError(_reason(error)) from None


def version(address: str, allow_private: bool) -> str:
    """A mark that changes when the photo does, found without reading it; empty if there is none."""

    def in_storage() -> str:
        entry = storage.stat(address)
        check_bytes(entry.size)
        return f"{entry.size} {entry.version}"

    return _reach(address, lambda: web.version(address, allow_private), in_storage)


def fetch(address: str | bytes, allow_private: bool) -> bytes:
    if isinstance(address, bytes):
        return address

    def in_storage() -> bytes:
        if not storage.is_s3(address):
            status = os.stat(address)
            if not stat.S_ISREG(status.st_mode):
                raise UnreadableError("not a file")
            check_bytes(status.st_size)
        return storage.read_bytes(address, MAX_BYTES + 1)

    data = _reach(address, lambda: web.fetch(address, MAX_BYTES + 1, allow_private), in_storage)
    check_bytes(len(data))
    return data


@lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, or that is broken, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        shared = ImageCms.Flags.NOCACHE  # so that threads can use one transform
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=shared
        )
    except (OSError, ImageCms.PyCMSError):
        return None


def upright(data: bytes, at_least: int) -> Image.Image:
    """The picture as a viewer shows it. A JPEG is decoded at the least size that is enough."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        if image.mode not in ("RGB", "CMYK"):
            image = image.convert("RGB")
        if profile and (transform := _to_srgb(profile, image.mode)):
            return transform.apply(image)
        return image if image.mode == "RGB" else image.convert("RGB")
    except Image.DecompressionBombError:
        raise UnreadableError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        kind = "a web page, not a photo" if data.lstrip()[:1] == b"<" else "not a photo"
        raise UnreadableError(kind if data else "an empty file") from None
    except MemoryError:  # this machine's fault, not the photo's
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableError(f"damaged: {_reason(error)}") from None


def ready_made(data: bytes) -> np.ndarray:
    try:
        feature = np.load(io.BytesIO(data), allow_pickle=False).squeeze().astype(np.float32)
    except (ValueError, EOFError, TypeError, MemoryError) as error:
        raise UnreadableError(f"not an array of numbers: {error}") from None
    if not (np.abs(feature) <= np.finfo(np.float16).max).all():
        raise UnreadableError("holds values that are not finite in float16")
    return feature.astype(np.float16)


@dataclass(frozen=True)
class Decoder:
    """Makes an encoder's input: uint8 pixels, or the float16 feature in a `.npy` file."""

    size: int  # 0 if the model has no backbone
    feature_shape: tuple[int, ...] | None  # None if a ready-made feature would not be enough

    @classmethod
    def of(cls, backbone: PhotoSpec, outputs: Sequence[str]) -> "Decoder":
        shape = tuple(backbone.shapes[outputs[0]]) if len(outputs) == 1 else None
        return cls(backbone.size, shape)

    def __call__(self, data: bytes) -> np.ndarray:
        if data.startswith(NPY_MAGIC):
            feature = ready_made(data)
            if not self.feature_shape or feature.shape != tuple(
                n for n in self.feature_shape if n > 1
            ):
                needed = self.feature_shape or "the photo itself"
                raise UnreadableError(
                    f"a feature of shape {feature.shape}; the model needs {needed}"
                )
            return feature.reshape(self.feature_shape)
        if not self.size:
            raise UnreadableError("not a .npy feature, which is all that this model takes")
        square = (self.size, self.size)  # no crop: maps and tags cover the whole photo
        return np.asarray(upright(data, self.size).resize(square, Image.Resampling.BICUBIC))


def each(
    work: Callable[..., T], addresses: Sequence[str | bytes], threads: int = 1
) -> list[T | UnreadableError]:
    """Apply `work` to every address, many at once if some are remote. An unreadable photo's
    error is returned, and an outage is raised."""

    def attempt(address: str | bytes) -> T | UnreadableError:
        try:
            return work(address)
        except UnreadableError as error:
            return UnreadableError(str(error))  # without the traceback, which holds the bytes

    if any(isinstance(address, str) and "://" in address for address in addresses):
        threads = storage.CONNECTIONS // 2
    if min(threads, len(addresses)) <= 1:
        return [attempt(address) for address in addresses]
    return in_threads(attempt, addresses, threads)
