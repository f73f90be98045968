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

from vistaray.pipelines.inputs.markup import without_markup

MAX_TEXT_CHARACTERS = 100_000
MAX_ITEMS = 1_000
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "dev", "validation", "validate", "development"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
PHOTO_EXTENSIONS = "jpe?g|png|webp|gif|bmp|tiff?|hei[cf]|avif|npy"
_PHOTO_END = re.compile(rf"(\.(?:{PHOTO_EXTENSIONS}))(?:\s*[,;]\s*|\s+)", re.IGNORECASE)
# A missing value, as R, pandas, databases and spreadsheets write one.
NULLS = {"NA", "N/A", "n/a", "<NA>", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"}
# No file has one of these names, so more spellings are safe where a photo is expected.
_NO_PHOTO = {null.casefold() for null in NULLS} | {"", "n.a.", "nil", "undefined", "-", "--", "?"}
# A comma before exactly three digits may mark thousands, so that is not taken for a decimal.
_DECIMAL = re.compile(r"(-?\d*)(?:\.|,(?!\d{3}$)|(?<=\b0),)(\d+)")


def is_null(cell: str) -> bool:
    return cell.strip() in NULLS


def is_no_photo(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().casefold() in _NO_PHOTO


def is_bracketed(cell: str) -> bool:
    """Whether the text spells a list."""
    value = cell.strip()
    return value[:1] + value[-1:] in ("[]", "{}")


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
    return _tidied(value.encode(errors="replace").decode())


def _tidied(value: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", value).replace("\xa0", " "))


def prose(value: str) -> str:
    """What `text` gave, as a browser would show it."""
    shown = without_markup(value)
    return value if shown == value else _tidied(shown).strip()


def label(cell: Any) -> str:
    """5, 5.0, 5,0 and 5E+00 are one name. What a spreadsheet shows for an error is none."""
    value = " ".join(unicodedata.normalize("NFKC", text(cell)).replace("\0", "").split())
    if re.fullmatch(r"-?\d+(\.0+|,00?|(\.\d+)?[eE]\+0\d)", value):
        return string(float(value.replace(",", ".")))
    return "" if re.fullmatch(r"#(N/A|NAME\?|[A-Z/0]+!)|NaN", value) else value


def class_name(cell: Any) -> str:
    """As `label`, and 4.5, 4.50 and 4,5 are one name too."""
    value = label(cell)
    if not (number := _DECIMAL.fullmatch(value)):
        return value
    whole = number[1] if number[1].strip("-") else f"{number[1]}0"
    fraction = number[2].rstrip("0")
    return f"{whole}.{fraction}" if fraction else whole


def split(cell: Any) -> str:
    value = string(cell).casefold()
    if value and value not in SPLITS:
        raise ValueError(f"is {value[:40]!r}; use train, valid or test")
    return SPLITS.get(value, "")


def _listed(inside: str, divide: Callable[[str], list[str]]) -> list[Any]:
    """The items between a list's brackets, as JSON, Python, NumPy or PostgreSQL write them."""
    try:
        return json.loads(f"[{inside}]")
    except (ValueError, RecursionError):
        all_quoted = not _QUOTED.sub("", inside).strip(", \n")
        if all_quoted:
            return [ast.literal_eval(item) for item in _QUOTED.findall(inside)]
        return [item.strip("\"' ") for item in divide(inside)]


def items(cell: Any, divide: Callable[[str], list[str]]) -> list[Any]:
    """The values in a cell that may hold several. `divide` parts those in plain text."""
    if isinstance(cell, list | tuple | np.ndarray):
        found = list(cell)
    elif not isinstance(cell, str):
        found = [cell]
    elif is_bracketed(cell):
        found = _listed(cell.strip()[1:-1], divide)
    else:
        found = divide(cell.strip())
    if len(found) > MAX_ITEMS:
        raise ValueError(f"has {len(found):,} items; the limit is {MAX_ITEMS:,}")
    return found


def _divide_paths(value: str) -> list[str]:
    """File names may hold commas and spaces, so those divide only where a name has ended."""
    value = re.sub(r"[,;\s]+(?=(?:https?|s3)://)", "|", _PHOTO_END.sub(r"\1|", value))
    return re.split(r"[|\n]", value)


def addresses(cell: Any, folder: str) -> tuple[str, ...]:
    """Where a cell's photos are, given the table's folder."""
    paths = (string(item) for item in items(cell, _divide_paths))
    return tuple(_resolve(path, folder) for path in paths if not is_no_photo(path))


def _resolve(path: str, folder: str) -> str:
    if path.startswith("file://"):
        path = unquote(path.removeprefix("file://"))
    if "://" in path:
        return path
    path = path.replace("\\", "/")
    if folder.startswith("s3://") and not path.startswith("/"):
        return "s3://" + posixpath.normpath(f"{folder.removeprefix('s3://')}/{path}")
    return posixpath.normpath(posixpath.join(folder, path))
