"""The VistaNet authors' Yelp set, and MVSA."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.columns import Columns
from vistaray.pipelines.inputs.importers.source import Source, lines
from vistaray.pipelines.inputs.records import records
from vistaray.pipelines.runtime.console import note

SENTIMENTS = ("negative", "neutral", "positive")


def yelp(source: Source) -> Iterator[dict[str, Any]]:
    """Uses the authors' features if they are there, else the photos, else the text alone."""
    files = [(name, path) for name in ("train", "valid") if (path := source.find(f"{name}.json"))]
    files += [("test", path) for path in source.matching(r"([^/]+)_test\.json").values()]
    if not files:
        source.require("train.json")
    if files[0][0] != "train":
        note("There is no train.json, so this table is for evaluating only.")
    if source.matching(r"photo_features/[^/]+/([^/]+)\.npy"):
        folder, suffix = "photo_features", "npy"
    elif source.matching(r"([^/]+)\.jpg"):
        folder, suffix = "photos", "jpg"
    else:
        folder = suffix = ""
        note("There are neither photo_features/ nor photos, so the table has text alone.")
    for split, path in files:
        for where, review in records(path, Columns(("_id", "Text", "Rating"), ("City", "Photos"))):
            try:
                names = [photo["_id"] for photo in review.get("Photos") or () if folder]
                yield {
                    "id": review["_id"],
                    "text": "\n".join(
                        part.strip() for part in review["Text"].split("|||") if part.strip()
                    ),
                    "photos": [
                        source.photo(f"{name}.{suffix}", f"{folder}/{name[:2]}") for name in names
                    ],
                    "label": review["Rating"],
                    "group": review.get("City"),
                    "split": split,
                }
            except (KeyError, TypeError, AttributeError):
                raise InputError(
                    f"{where} is not a review with _id, Text, Rating and Photos."
                ) from None


def _agreed(votes: Sequence[str]) -> str | None:
    label, count = Counter(votes).most_common(1)[0]
    return label if 2 * count > len(votes) else None


def mvsa(source: Source) -> Iterator[dict[str, Any]]:
    """The usual rule: a majority of annotators for the text and for the photo; positive against
    negative is dropped, and either wins over neutral."""
    path = source.require("labelResultAll.txt")
    dropped = 0
    for number, line in enumerate(lines(path), 1):
        name, *votes = line.lower().replace(",", " ").split() or [""]
        if name == "id":  # the header
            continue
        if not votes or len(votes) % 2 or not set(votes) <= set(SENTIMENTS):
            raise InputError(f"{path}, line {number} is not an id followed by text,image labels.")
        verdicts = {_agreed(votes[0::2]), _agreed(votes[1::2])}
        if None in verdicts or verdicts == {"positive", "negative"}:
            dropped += 1
            continue
        tweet = storage.read_bytes(source.require(f"{name}.txt"))
        try:
            text = tweet.decode("utf-8-sig")
        except UnicodeDecodeError:  # a quarter of the set's files were saved in this encoding
            text = tweet.decode("gb18030", "replace")
        (label,) = verdicts - {"neutral"} or {"neutral"}
        yield {
            "id": name,
            "text": text.strip(),
            "photos": [source.photo(f"{name}.jpg", "data")],
            "label": label,
        }
    if dropped:
        note(f"Left out {dropped:,} tweet(s) whose labels conflict.")
