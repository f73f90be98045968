"""Answering a search. The last index stays open, and torch is loaded only if pixels are
involved."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.search.index import Hit, Index
from vistaray.pipelines.search.layout import MANIFEST

if TYPE_CHECKING:
    from vistaray.pipelines.recipes.predictor import Predictor


def _version(folder: str) -> str:
    """Changes when the index does, or when a local segment is damaged behind its manifest."""
    manifest = f"{folder}/{MANIFEST}"
    files = [storage.stat(manifest)] if storage.is_file(manifest) else []
    if not storage.is_s3(folder):
        files += storage.listing(f"{folder}/segments")
    return " ".join(file.version for file in files)


@lru_cache(1)
def _opened(folder: str, version: str) -> Index:
    index = Index(folder)
    if not storage.is_s3(folder):  # from S3, a search downloads only the files that it needs
        index.check_segments()
    return index


def open_index(folder: str) -> Index:
    return _opened(folder, _version(folder))


@lru_cache(1)
def _predictor(index: Index, allow_private: bool) -> "Predictor":
    from vistaray.models.devices import best_device

    return index.model().predictor(best_device(), allow_private)


def by_photo(index: Index, photo: str, top: int, allow_private: bool) -> list[Hit]:
    row = Row("--photo", "", photos=cells.addresses([os.path.expanduser(photo)], os.getcwd()))
    answers = _predictor(index, allow_private).answer([row])
    if not answers.arrays["readable"][0]:
        raise InputError(f"--photo: {answers.note(row) or 'name a file'}.")
    return index.by_embedding(answers.arrays["embedding"][0], top)


def results_page(
    index: Index, hits: list[Hit], query: str, tags: Sequence[int], allow_private: bool
) -> bytes:
    predictor = _predictor(index, allow_private)
    return predictor.bundle.recipe.search_page(predictor, [dict(hit) for hit in hits], query, tags)
