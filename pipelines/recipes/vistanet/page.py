"""VistaNet's page: which sentences each photo points at."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vistaray.models.vistanet.terms import WORD
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.pages import html
from vistaray.pipelines.recipes.predictor import Answers, batched
from vistaray.pipelines.recipes.vistanet.predictor import Attention, ReviewPredictor
from vistaray.pipelines.recipes.vistanet.sentences import split_sentences

MOST_CLASSES = 10


def _pieces(
    sentence: str, weights: np.ndarray | None, max_words: int
) -> list[tuple[str, float | None]]:
    """The sentence as written, cut into words with their weights and the text between them."""
    if weights is None:
        return [(sentence, None)]
    above_even = np.maximum(weights - 1 / len(weights), 0)
    levels = iter((above_even / max(above_even.max(), 0.05)).tolist())
    pieces: list[tuple[str, float | None]] = []
    for line in sentence.splitlines(keepends=True):
        end = 0
        for match in list(WORD.finditer(line))[:max_words]:
            pieces += [(line[end : match.start()], None), (match[0], next(levels))]
            end = match.end()
        pieces.append((line[end:], None))
    return pieces


def _is_wrong(row: Row, label: str) -> bool:
    return bool(row.labels) and row.labels[0].casefold() != label.casefold()


def _card(
    predictor: ReviewPredictor, row: Row, record: dict[str, Any], seen: Attention
) -> dict[str, Any]:
    views: list[dict[str, Any]] = [{"name": "All", "photo": None, "weight": 1.0}]
    weights = [seen.overall]
    if seen.photos and predictor.config.attention == "visual":
        pictures = [html.thumbnail(photo, 200, predictor.allow_private) for photo in seen.photos]
        listed = zip(
            [*map(html.file_name, seen.photos), "Text alone"],
            [*pictures, None],
            np.roll(seen.views, -1),
            strict=True,
        )
        views += [
            {"name": name, "photo": picture, "weight": weight} for name, picture, weight in listed
        ]
        weights += [*np.roll(seen.by_view, -1, axis=0)]
    lights = np.array([view / view.max() for view in weights]).T.tolist()
    likeliest = sorted(record["probabilities"].values())[-MOST_CLASSES:][0]
    config = predictor.config
    return record | {
        "truth": row.labels[0] if row.labels else None,
        "wrong": _is_wrong(row, record["label"]),
        "probabilities": [
            (name, p) for name, p in record["probabilities"].items() if p >= likeliest
        ],
        "views": views,
        "cut": len(split_sentences(row.text)) > config.max_sentences,
        "sentences": [
            {
                "pieces": _pieces(text, seen.words[n] if seen.words else None, config.max_words),
                "lights": lights[n],
                "weight": weights[0][n],
            }
            for n, text in enumerate(seen.sentences)
        ],
    }


def review_page(
    predictor: ReviewPredictor, parts: Iterable[Answers], title: str, limit: int
) -> tuple[bytes, int]:
    """The page and its number of reviews: mistakes, the most confident first, then table order."""
    chosen: list[tuple[float, Row]] = []
    total = 0
    for answers in parts:
        total += len(answers.rows)
        for row, p in zip(answers.rows, answers.arrays["probabilities"], strict=True):
            chosen.append(
                (-p.max() if _is_wrong(row, predictor.shape.classes[p.argmax()]) else 0, row)
            )
        chosen = sorted(chosen, key=lambda item: item[0])[:limit]
    cards = []
    for rows in batched((row for _, row in chosen), predictor.chunk):
        answers, attention = predictor.explain(rows)
        cards += [
            _card(predictor, *item)
            for item in zip(rows, predictor.records(answers), attention, strict=True)
        ]
    page = html.render(
        __package__,
        "reviews.html",
        title=title,
        reviews=cards,
        total=total,
        views=max((len(card["views"]) for card in cards), default=0),
        labelled=any(card["truth"] for card in cards),
        attends_to_words=predictor.config.reader == "words"
        and predictor.config.attention != "none",
    )
    return page, len(cards)
