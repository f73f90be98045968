"""DMAN's pages: where each tag looked, a photo's neighbours, and search results."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from vistaray.models.metrics import THRESHOLD
from vistaray.models.vectors import unit
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.pages import html
from vistaray.pipelines.recipes.dman.predictor import PhotoPredictor
from vistaray.pipelines.recipes.predictor import Answers, batched

TAGS_SHOWN = 5
NEIGHBOURS_SHOWN = 6
PHOTO_PIXELS = 256
NEIGHBOUR_PIXELS = 112
Card = dict[str, Any]  # what the template shows of one photo


def _card(predictor: PhotoPredictor, answers: Answers, number: int, tags: Sequence[int]) -> Card:
    row = answers.rows[number]
    (record,) = predictor.records(answers.take(np.array([number])))
    card = {
        "id": row.id,
        "name": html.file_name(row.photos[0]) if row.photos else "",
        "note": record["note"],
        "photo": None,
        "detail": "",
        "maps": [],
        "neighbours": [],
        "trained_on": False,
    }
    if not answers.arrays["readable"][number]:
        return card

    card["photo"] = html.thumbnail(row.photos[0], PHOTO_PIXELS, predictor.allow_private)
    labels = sorted(record["labels"].items(), key=lambda item: -item[1])
    card["detail"] = ", ".join(
        f"{name} {chance:.0%}" for name, chance in labels if chance > THRESHOLD
    )
    chances = answers.arrays["tags"][number]
    card["maps"] = [
        {
            "tag": predictor.shape.tags[tag],
            "probability": chances[tag],
            "uri": html.heat_map(answers.arrays["maps"][number, tag]),
        }
        for tag in tags or np.argsort(-chances)[:TAGS_SHOWN].tolist()
    ]
    return card


def _cards(predictor: PhotoPredictor, rows: Sequence[Row], tags: Sequence[int] = ()) -> list[Card]:
    """With maps for `tags`, or else for each photo's likeliest."""
    cards = []
    for chunk in batched(rows, predictor.chunk):
        answers = predictor.answer(chunk, maps=True)
        cards += [_card(predictor, answers, number, tags) for number in range(len(chunk))]
    return cards


def _nearest(embeddings: np.ndarray, readable: np.ndarray, number: int) -> dict[int, float]:
    """The other readable rows that are most like this one, each with its cosine."""
    similarity = embeddings @ embeddings[number]
    others = np.flatnonzero(readable & (np.arange(len(readable)) != number))
    nearest = others[np.argsort(-similarity[others])[:NEIGHBOURS_SHOWN]]
    return {int(other): float(similarity[other]) for other in nearest}


def photo_page(
    predictor: PhotoPredictor, parts: Iterable[Answers], title: str, limit: int
) -> tuple[bytes, int]:
    """The page for the first `limit` photos, with neighbours from the whole table, and their
    count."""
    rows: list[Row] = []
    embeddings = []
    readable: list[bool] = []
    trained_on: list[bool] = []
    for answers in parts:
        if len(rows) < limit:
            trained_on += predictor.trained_on(answers).tolist()
        rows += answers.rows
        embeddings.append(unit(answers.arrays["embedding"]).astype(np.float16))
        readable += answers.arrays["readable"].tolist()

    @cache
    def small_photo(number: int) -> html.Thumbnail | None:
        return html.thumbnail(rows[number].photos[0], NEIGHBOUR_PIXELS, predictor.allow_private)

    cards = _cards(predictor, rows[:limit])
    if cards:
        table = np.concatenate(embeddings).astype(np.float32)
        is_readable = np.array(readable)
        for number in np.flatnonzero(is_readable[:limit]).tolist():
            cards[number]["trained_on"] = trained_on[number]
            cards[number]["neighbours"] = [
                {"id": rows[other].id, "similarity": similarity, "photo": small_photo(other)}
                for other, similarity in _nearest(table, is_readable, number).items()
            ]

    lead = f"{len(cards)} of {len(rows)} photos."
    if known := sum(card["trained_on"] for card in cards):
        lead += f" The model saw {known} of these in training or validation."
    return html.render(__package__, "photos.html", title=title, lead=lead, cards=cards), len(cards)


def search_page(
    predictor: PhotoPredictor, hits: Sequence[dict[str, Any]], query: str, tags: Sequence[int]
) -> bytes:
    cards = _cards(predictor, [Row("", hit["id"], photos=(hit["photo"],)) for hit in hits], tags)
    for card, hit in zip(cards, hits, strict=True):
        card["detail"] = f"score {hit['score']:.3f}"
    return html.render(
        __package__,
        "photos.html",
        title=f"Search: {query}",
        lead=f"The best {len(cards)} photos.",
        cards=cards,
    )
