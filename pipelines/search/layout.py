"""The files in an index's folder, and telling a damaged index from a folder that is none.

index.json     the manifest. It is written last, and lists the files below that count
segments/      NAME.arrow, NAME.embeddings.npy and NAME.tags.npy for each segment
NAME.faiss     in a large index
model/         the model that made the embeddings
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from vistaray.models.errors import InputError
from vistaray.pipelines import storage

# In format 1, a photo without an id has its row number. In format 2 it has its address.
FORMAT = 2
MANIFEST = "index.json"
MODEL = "model"
MARKER = f"{MODEL}/.index"  # the first file that a new index gets
CLAIM = ".claim"
SEGMENT_FILES = ("arrow", "embeddings.npy", "tags.npy")
_DATA = re.compile(r"segments/[0-9a-f]{32}\.(arrow|embeddings\.npy|tags\.npy)|[0-9a-f]{32}\.faiss")
# Drafts that a killed job left, and format 1's lists of unreadable photos.
_LEFTOVER = re.compile(r"(segments/)?\.[0-9a-f]{32}\.partial|unreadable/[0-9a-f]{12}\.csv")
_HARMLESS = (".DS_Store", ".gitkeep", "Thumbs.db")


class Segment(TypedDict):
    name: str
    rows: int


class Manifest(TypedDict):
    format: int
    model: dict[str, str]  # its "uri", and the digest of its "weights"
    tags: list[str]
    segments: list[Segment]
    replaced: list[int]  # places whose photo has a newer one. A finished job leaves none
    faiss: str | None
    row_numbers: bool  # whether it began in format 1, so that some ids may be row numbers


def damaged(folder: str, reason: object) -> InputError:
    return InputError(
        f"The index {folder} is damaged: {str(reason).rstrip('.')}. Restore it from a copy, or "
        "index the photos again into a new folder."
    )


@contextmanager
def reading(folder: str, name: str) -> Iterator[None]:
    """Whatever goes wrong in reading one of an index's files is damage."""
    try:
        yield
    except PermissionError as error:
        raise InputError(f"{folder}/{name} cannot be read: {error.strerror or error}.") from None
    except FileNotFoundError:
        raise damaged(folder, f"{name} is missing") from None
    # FAISS raises RuntimeError, and NumPy's header parser SyntaxError.
    except (OSError, ValueError, EOFError, RuntimeError, SyntaxError) as error:
        raise damaged(folder, f"{name} cannot be read ({error})") from None


def _names(folder: str) -> list[str]:
    return [entry.path.removeprefix(f"{folder}/") for entry in storage.listing(folder)]


def _parsed(folder: str) -> Manifest:
    content = json.loads(storage.read_bytes(f"{folder}/{MANIFEST}"))
    if content["format"] > FORMAT:
        raise InputError(f"{folder} was made by a later vistaray. Upgrade to open it.")
    if content["format"] == 1:
        content["row_numbers"] = True
    match content:
        case {
            "model": dict(),
            "tags": list(),
            "segments": list(segments),
            "replaced": list(),
            "faiss": str() | None,
            "row_numbers": bool(),
        } if all(isinstance(part["name"], str) and part["rows"] > 0 for part in segments):
            return content
    raise ValueError("not a manifest")


def read_manifest(folder: str) -> Manifest | None:
    """None if the folder is no index."""
    try:
        return _parsed(folder)
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if any(map(_DATA.fullmatch, _names(folder))):
            raise damaged(folder, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        if storage.is_file(f"{folder}/{MARKER}") or any(map(_DATA.fullmatch, _names(folder))):
            raise damaged(folder, f"{MANIFEST} is not a whole manifest") from None
    return None


def check_output(folder: str) -> None:
    """Refuse a place that is neither an index, nor empty, nor left by a first run that stopped."""
    if storage.is_file(folder):
        raise InputError(f"--output {folder} is a file. An index is a folder.")
    if read_manifest(folder):
        return
    names = _names(folder)
    if os.path.islink(f"{folder}/{MODEL}"):  # a listing does not follow it, but writing would
        names.append(MODEL)
    ours = (CLAIM, f"{MODEL}/") if MARKER in names else (CLAIM,)
    for name in names:
        if not (name.startswith(ours) or name in _HARMLESS or _LEFTOVER.fullmatch(name)):
            raise InputError(
                f"--output {folder} is not an index, and holds other files, such as {name}. "
                "Choose a new or an empty folder."
            )


def erase_unlisted(folder: str, manifest: Manifest) -> None:
    """Delete the files that are the index's own, but that the manifest does not list."""
    listed = {f"{part['name']}.{kind}" for part in manifest["segments"] for kind in SEGMENT_FILES}
    for name in _names(folder):
        unlisted = _DATA.fullmatch(name) and name not in listed and name != manifest["faiss"]
        if unlisted or _LEFTOVER.fullmatch(name):
            storage.remove(f"{folder}/{name}")
