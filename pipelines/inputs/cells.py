"""What a cell means, however it was typed. Each parser raises ValueError with the reason."""

import ast
import json
import math
import posixpath
import re
import unicodedata
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import numpy as np

MAX_TEXT_CHARACTERS = 100_000
MAX_ITEMS = 1_000
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "dev", "validation", "validate", "development"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_PHOTO_END = re.compile(
    r"(\.(?:jpe?g|png|webp|gif|bmp|tiff?|hei[cf]|avif|npy))(?:\s*[,;]\s*|\s+)", re.IGNORECASE
)


def string(cell: Any) -> str:
    """One value as text; empty if it is missing. Pandas turns the id 7 into 7.0, so that is 7."""
    if isinstance(cell, str):
        return cell.strip()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, list | tuple | dict | np.ndarray):
        raise ValueError("must be one value, not a list or object")
    if isinstance(cell, bytes):
        return cell.decode().strip()
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def text(cell: Any) -> str:
    value = string(cell)
    if len(value) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"has {len(value):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    # A tweet cut in the middle of an emoji leaves half a surrogate pair, which no tokeniser takes.
    value = value.encode(errors="replace").decode()
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", value).replace("\xa0", " "))


def label(cell: Any) -> str:
    """5, 5.0, 5,0 and 5E+00 are one name. What a spreadsheet shows for an error is none."""
    value = " ".join(unicodedata.normalize("NFKC", text(cell)).replace("\0", "").split())
    if re.fullmatch(r"-?\d+(\.0+|,00?|(\.\d+)?[eE]\+0\d)", value):
        return string(float(value.replace(",", ".")))
    return "" if re.fullmatch(r"#(N/A|NAME\?|[A-Z/0]+!)|NaN", value) else value


def split(cell: Any) -> str:
    value = string(cell).casefold()
    if value and value not in SPLITS:
        raise ValueError(f"is {value[:40]!r}; use train, valid or test")
    return SPLITS.get(value, "")


def items(cell: Any, divide: Callable[[str], list[str]]) -> list[Any]:
    if isinstance(cell, list | tuple | np.ndarray):
        found = list(cell)
    elif not isinstance(cell, str):
        found = [cell]
    elif (value := cell.strip())[:1] + value[-1:] in ("[]", "{}"):
        try:
            found = json.loads(f"[{value[1:-1]}]")
        except (ValueError, RecursionError):  # as Python, NumPy or PostgreSQL print a list
            if _QUOTED.sub("", value[1:-1]).strip(", \n"):
                found = [item.strip("\"' ") for item in divide(value[1:-1])]
            else:
                found = [ast.literal_eval(item) for item in _QUOTED.findall(value)]
    else:
        found = divide(value)
    if len(found) > MAX_ITEMS:
        raise ValueError(f"has {len(found):,} items; the limit is {MAX_ITEMS:,}")
    return found


def labels(cell: Any) -> tuple[str, ...]:
    names = map(label, items(cell, re.compile(r"[|;,\n]").split))
    return tuple(dict.fromkeys(name for name in names if name))


def tags(cell: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.lower() for name in labels(cell)))


def _divide_paths(value: str) -> list[str]:
    """File names may hold commas and spaces, so those divide only where a name has ended."""
    value = re.sub(r"[,;\s]+(?=(?:https?|s3)://)", "|", _PHOTO_END.sub(r"\1|", value))
    return re.split(r"[|\n]", value)


def addresses(cell: Any, folder: str) -> tuple[str, ...]:
    """Where a cell's photos are, given the table's folder."""
    paths = (string(item) for item in items(cell, _divide_paths))
    return tuple(_resolve(path, folder) for path in paths if path)


def _resolve(path: str, folder: str) -> str:
    if path.startswith("file://"):
        path = unquote(path.removeprefix("file://"))
    if "://" in path:
        return path
    path = path.replace("\\", "/")
    if folder.startswith("s3://") and not path.startswith("/"):
        return "s3://" + posixpath.normpath(f"{folder.removeprefix('s3://')}/{path}")
    return posixpath.normpath(posixpath.join(folder, path))
