"""Answering a search. The last index stays open, and torch is loaded only if pixels are
involved."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.search.index import Index


@lru_cache(1)
def _opened(folder: str, version: str) -> Index:
    return Index(folder)


def open_index(folder: str) -> Index:
    manifest = f"{folder}/index.json"
    return _opened(folder, storage.stat(manifest).version if storage.is_file(manifest) else "")


@lru_cache(1)
def _predictor(index: Index, allow_private: bool) -> Any:
    from vistaray.models.devices import best_device
    from vistaray.pipelines.inference.saved import read_bundle

    return read_bundle(index.local("model")).predictor(best_device(), allow_private)


def by_photo(index: Index, photo: str, top: int, allow_private: bool) -> list[dict[str, Any]]:
    row = Row("--photo", "", photos=cells.addresses([os.path.expanduser(photo)], os.getcwd()))
    answers = _predictor(index, allow_private).answer([row])
    if not answers.arrays["seen"][0]:
        raise InputError(f"--photo: {answers.note(row) or 'name a file'}.")
    return index.by_embedding(answers.arrays["embedding"][0], top)


def results_page(
    index: Index, hits: list[dict[str, Any]], query: str, tags: Sequence[int], allow_private: bool
) -> bytes:
    predictor = _predictor(index, allow_private)
    return predictor.bundle.recipe.search_page(predictor, hits, query, tags)
