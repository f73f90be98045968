"""The explanation page for either model."""

from collections.abc import Iterable
from typing import Any

from vistaray.pipelines.inference.predictor import Answers
from vistaray.pipelines.pages.photo_page import photo_page
from vistaray.pipelines.pages.review_page import review_page


def explanation_page(
    predictor: Any, parts: Iterable[Answers], title: str, limit: int
) -> tuple[bytes, int]:
    """The page, and how many rows it shows."""
    page = review_page if predictor.config.model == "vistanet" else photo_page
    return page(predictor, parts, title, limit)
