"""vistaray search"""

import os
from dataclasses import dataclass
from typing import Any, Unpack

from vistaray.jobs.explain import page_path
from vistaray.jobs.options import Place, StorageOptions, Words, at_least_one, verb
from vistaray.jobs.results import Block, Result
from vistaray.models.errors import InputError
from vistaray.pipelines import storage


@dataclass(repr=False)
class Search(Result):
    results: list[dict[str, Any]]  # "id", "score" and "photo"

    def blocks(self) -> list[Block]:
        return [[("id", "score", "photo"), *([*hit.values()] for hit in self.results)]]


@verb
def search(
    folder: Place,
    *,
    tag: Words | None = None,
    photo: Place | None = None,
    top: int = 10,
    html: Place | None = None,
    allow_private_urls: bool = False,
    **options: Unpack[StorageOptions],
) -> Search:
    """Find indexed photos by what they show, or by an example.

    Args:
        folder: Made by `vistaray index`.
        tag: A tag that the photos must show. May be repeated.
        photo: A photo that they must resemble.
        top: How many to return.
        html: Also write the results, with their attention maps, to this page.
        allow_private_urls: Fetch photo URLs from private and link-local addresses too.
    """
    from vistaray.pipelines.search import queries

    tags = [tag] if isinstance(tag, str) else list(tag or ())
    if bool(tags) == (photo is not None):
        raise InputError("Give either --tag or --photo.")
    at_least_one(top=top)
    page = html and page_path(html, "--html")
    index = queries.open_index(storage.absolute(folder))
    numbers = index.tag_numbers(tags)
    if photo is None:
        hits = index.by_tags(numbers, top)
        query = " + ".join(tags)
    else:
        hits = queries.by_photo(index, os.fspath(photo), top, allow_private_urls)
        query = f"photos like {os.path.basename(storage.redacted(os.fspath(photo)))}"
    if page:
        storage.write_bytes(
            page, queries.results_page(index, hits, query, numbers, allow_private_urls)
        )
    return Search([{**hit, "photo": storage.redacted(hit["photo"])} for hit in hits])
