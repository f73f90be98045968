"""vistaray index"""

import os
from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import Place, Table, TableOptions, reading_of, store_of, verb
from vistaray.jobs.results import Block, Result, counted
from vistaray.models.errors import InputError
from vistaray.pipelines.storage import output_path


@dataclass(repr=False)
class Indexing(Result):
    rows: int
    output: str
    photos: dict[str, int]
    seconds: dict[str, float]

    def blocks(self) -> list[Block]:
        return [f"Photos: {counted(self.photos)}. {self.output} now holds {self.rows:,}."]


@verb
def index(
    model: Place, table: Table, *, output: Place, **options: Unpack[TableOptions]
) -> Indexing:
    """Make a table's photos searchable, or add them to an index that exists.

    Args:
        model: A dman model. The index keeps a copy of it.
        table: Needs only `photo`. Give an `id` too if you will add more later.
        output: The index's folder.
    """
    from vistaray.pipelines.runtime.console import Stopwatch

    watch, reading, folder = Stopwatch(), reading_of(options), output_path(output, "--output")
    from vistaray.pipelines.inputs.records import Columns
    from vistaray.pipelines.inputs.tables import read_rows
    from vistaray.pipelines.registry.models import load_bundle
    from vistaray.pipelines.search.building import add_photos

    bundle = load_bundle(model, store_of(options))
    if not bundle.recipe.can_index:
        raise InputError(f"{model} is a {bundle.config.model} model, which embeds no photos.")
    rows = read_rows(table, Columns(("photo",), ("id",), reading.columns), reading.encoding)
    built, counts = add_photos(folder, bundle, os.fspath(model), rows, reading)
    return Indexing(len(built), folder, counts, watch.seconds())
