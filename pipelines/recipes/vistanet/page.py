"""VistaNet's page: which sentences each photo points at."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from vistaray.models.vistanet.terms import WORD
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.pages import html
from vistaray.pipelines.recipes.predictor import Answers, batched
from vistaray.pipelines.recipes.vistanet.predictor import Attention, ReviewPredictor
from vistaray.pipelines.recipes.vistanet.sentences import split_sentences

MOST_CLASSES = 10  # whose probabilities a card lists
THUMBNAIL_PIXELS = 200
# A word is fully underlined only if its weight is this far above an even share, so that a sentence
# with nearly even weights stays pale.
FULL_UNDERLINE = 0.05


class _View(NamedTuple):
    """One choice of whose attention to show."""

    name: str
    photo: html.Thumbnail | None
    weight: float  # its share of the attention
    sentence_weights: np.ndarray


def _pieces(
    sentence: str, weights: np.ndarray | None, max_words: int
) -> list[tuple[str, float | None]]:
    """The sentence as written, cut into words with their weights and the text between them."""
    if weights is None:
        return [(sentence, None)]
    above_even = np.maximum(weights - 1 / len(weights), 0)
    levels = iter((above_even / max(above_even.max(), FULL_UNDERLINE)).tolist())
    pieces: list[tuple[str, float | None]] = []
    for line in sentence.splitlines(keepends=True):
        end = 0
        for match in list(WORD.finditer(line))[:max_words]:
            pieces.append((line[end : match.start()], None))
            pieces.append((match[0], next(levels)))
            end = match.end()
        pieces.append((line[end:], None))
    return pieces


def _is_wrong(row: Row, label: str) -> bool:
    return bool(row.labels) and row.labels[0].casefold() != label.casefold()


def _views(predictor: ReviewPredictor, attention: Attention) -> list[_View]:
    views = [_View("All", None, 1.0, attention.overall)]
    if attention.photos and predictor.config.attention == "visual":
        for slot, photo in enumerate(attention.photos, 1):
            name = html.file_name(photo)
            picture = html.thumbnail(photo, THUMBNAIL_PIXELS, predictor.allow_private)
            views.append(_View(name, picture, attention.views[slot], attention.by_view[slot]))
        views.append(_View("Text alone", None, attention.views[0], attention.by_view[0]))
    return views


def _card(
    predictor: ReviewPredictor,
    row: Row,
    record: dict[str, Any],
    attention: Attention,
    trained_on: bool,
) -> dict[str, Any]:
    config = predictor.config
    views = _views(predictor, attention)
    # In each view, the sentence with the most weight is fully lit.
    lights = np.array([view.sentence_weights / view.sentence_weights.max() for view in views])
    sentences = []
    for number, text in enumerate(attention.sentences):
        word_weights = attention.words[number] if attention.words else None
        sentences.append(
            {
                "pieces": _pieces(text, word_weights, config.max_words),
                "lights": lights[:, number].tolist(),
                "weight": views[0].sentence_weights[number],
            }
        )
    probabilities = record["probabilities"]
    least_listed = min(sorted(probabilities.values())[-MOST_CLASSES:])
    return record | {
        "truth": row.labels[0] if row.labels else None,
        "wrong": _is_wrong(row, record["label"]),
        "trained_on": trained_on,
        "probabilities": [(name, p) for name, p in probabilities.items() if p >= least_listed],
        "views": views,
        "cut": len(split_sentences(row.text)) > config.max_sentences,
        "sentences": sentences,
    }


def _choose(classes: list[str], parts: Iterable[Answers], limit: int) -> tuple[list[Row], int]:
    """Mistakes, the most confident first, then table order; and how many rows there are in all."""
    chosen: list[tuple[float, Row]] = []  # each row, after its confidence in a wrong answer
    total = 0
    for answers in parts:
        total += len(answers.rows)
        for row, probabilities in zip(answers.rows, answers.arrays["probabilities"], strict=True):
            wrong = _is_wrong(row, classes[probabilities.argmax()])
            chosen.append((probabilities.max() if wrong else 0, row))
        chosen = sorted(chosen, key=lambda item: -item[0])[:limit]
    return [row for _, row in chosen], total


def review_page(
    predictor: ReviewPredictor, parts: Iterable[Answers], title: str, limit: int
) -> tuple[bytes, int]:
    """The page and its number of reviews."""
    config = predictor.config
    chosen, total = _choose(predictor.shape.classes, parts, limit)
    cards = []
    for rows in batched(chosen, predictor.chunk):
        answers, attention = predictor.explain(rows)
        records = predictor.records(answers)
        trained_on = predictor.trained_on(answers).tolist()
        for about_row in zip(rows, records, attention, trained_on, strict=True):
            cards.append(_card(predictor, *about_row))
    page = html.render(
        __package__,
        "reviews.html",
        title=title,
        reviews=cards,
        total=total,
        trained_on=sum(card["trained_on"] for card in cards),
        views=max((len(card["views"]) for card in cards), default=0),
        labelled=any(card["truth"] for card in cards),
        attends_to_words=config.reader == "words" and config.attention != "none",
    )
    return page, len(cards)
