"""vistaray index"""

import os
from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import (
    ComputeOptions,
    Place,
    Table,
    Words,
    compute_of,
    reading_of,
    store_of,
    verb,
)
from vistaray.jobs.results import Block, Result, counted, ran_on
from vistaray.models.errors import InputError
from vistaray.pipelines.runtime.console import Resources, Stopwatch
from vistaray.pipelines.storage import output_path


@dataclass(repr=False)
class Indexing(Result):
    rows: int
    output: str
    photos: dict[str, int]
    moved: int
    removed: int
    seconds: dict[str, float]
    resources: Resources

    def blocks(self) -> list[Block]:
        changes = {"moved": self.moved, "removed": self.removed}
        counts = self.photos | {name: count for name, count in changes.items() if count}
        summary = f"Photos: {counted(counts)}. {self.output} now holds {self.rows:,}."
        return [*ran_on(self.resources), summary]


@verb
def index(
    model: Place,
    table: Table | None = None,
    *,
    output: Place,
    sync: bool = False,
    remove: Words | None = None,
    **options: Unpack[ComputeOptions],
) -> Indexing:
    """Make a table's photos searchable, or bring an index up to date with them.

    Args:
        model: A dman model. The index keeps a copy of it.
        table: Needs only `photo`. Without an `id`, a photo's path is its id.
        output: The index's folder.
        sync: Also take out every photo that the table does not list.
        remove: The id of a photo to take out. May be repeated, and needs no table.
    """

    watch = Stopwatch()
    folder = output_path(output, "--output")
    unwanted = [remove] if isinstance(remove, str | int | os.PathLike) else list(remove or ())
    if table is None and (sync or not unwanted):
        raise InputError("Give a table of photos. Only --remove on its own needs none.")
    from vistaray.pipelines.inference.tables import Inference
    from vistaray.pipelines.inputs.tables import read_rows
    from vistaray.pipelines.registry.models import load_bundle
    from vistaray.pipelines.search.building import Update, update_index

    store = store_of(options)
    with watch.stage("load"):
        bundle = load_bundle(model, store)
    if not bundle.recipe.can_index:
        raise InputError(f"{model} is a {bundle.config.model} model, which embeds no photos.")
    reading = bundle.reading(reading_of(options))
    columns = reading.roles(["photo"], ["id"])
    with watch.stage("read"):
        rows = [] if table is None else read_rows(table, columns, reading.encoding)
    inference = Inference(reading, store, compute_of(options), watch)
    with watch.stage("index"):
        update = Update(rows, sync, unwanted)
        done = update_index(folder, bundle, os.fspath(model), update, inference)
    return Indexing(
        done.rows, folder, done.photos, done.moved, done.removed, watch.seconds(), watch.resources
    )
