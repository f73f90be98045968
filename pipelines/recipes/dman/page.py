"""DMAN's pages: where each tag looked, a photo's neighbours, and search results."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from vistaray.models.vectors import unit
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.pages import html
from vistaray.pipelines.recipes.dman.predictor import PhotoPredictor
from vistaray.pipelines.recipes.predictor import Answers, batched

TAGS_SHOWN, NEIGHBOURS = 5, 6


def _cards(
    predictor: PhotoPredictor, rows: Sequence[Row], tags: Sequence[int] = ()
) -> list[dict[str, Any]]:
    """With maps for `tags`, or else for each photo's likeliest."""
    cards = []
    for chunk in batched(rows, predictor.chunk):
        answers = predictor.answer(chunk, maps=True)
        for number, (row, record) in enumerate(zip(chunk, predictor.records(answers), strict=True)):
            seen, p, maps = (answers.arrays[name][number] for name in ("seen", "tags", "maps"))
            shown = (tags or np.argsort(-p)[:TAGS_SHOWN].tolist()) if seen else []
            labels = sorted((record["labels"] or {}).items(), key=lambda item: -item[1])
            cards.append(
                {
                    "id": row.id,
                    "name": html.file_name(row.photos[0]) if row.photos else "",
                    "photo": html.thumbnail(row.photos[0], 256, predictor.allow_private)
                    if seen
                    else None,
                    "note": record["note"],
                    "detail": ", ".join(
                        f"{name} {chance:.0%}" for name, chance in labels if chance > 0.5
                    ),
                    "maps": [
                        {
                            "tag": predictor.shape.tags[n],
                            "probability": p[n],
                            "uri": html.heat_map(maps[n]),
                        }
                        for n in shown
                    ],
                    "neighbours": [],
                }
            )
    return cards


def photo_page(
    predictor: PhotoPredictor, parts: Iterable[Answers], title: str, limit: int
) -> tuple[bytes, int]:
    """The page for the first `limit` photos, with neighbours from the whole table, and their
    count."""
    rows: list[Row] = []
    embeddings, readable = [], []
    for answers in parts:
        rows += answers.rows
        embeddings.append(unit(answers.arrays["embedding"]).astype(np.float16))
        readable += answers.arrays["seen"].tolist()
    cards = _cards(predictor, rows[:limit])
    small = cache(lambda address: html.thumbnail(address, 112, predictor.allow_private))
    if cards:
        everything = np.concatenate(embeddings).astype(np.float32)
        for number in np.flatnonzero(readable[:limit]):
            similarity = np.where(readable, everything @ everything[number], -np.inf)
            similarity[number] = -np.inf
            cards[number]["neighbours"] = [
                {"id": rows[n].id, "similarity": similarity[n], "photo": small(rows[n].photos[0])}
                for n in np.argsort(-similarity)[:NEIGHBOURS]
                if similarity[n] > -np.inf
            ]
    lead = f"{len(cards)} of {len(rows)} photos."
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
