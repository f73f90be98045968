"""vistaray explain"""

import os
from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import (
    Place,
    Table,
    TableOptions,
    at_least_one,
    reading_of,
    store_of,
    verb,
)
from vistaray.jobs.results import Block, Result
from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.storage import output_path


@dataclass(repr=False)
class Explanation(Result):
    rows: int
    output: str

    def blocks(self) -> list[Block]:
        return [f"Explained {self.rows:,} rows in {self.output}."]


def page_path(path: Place, option: str) -> str:
    if not os.fspath(path).lower().endswith((".html", ".htm")):
        raise InputError(f"{option} {path} must end in .html.")
    return output_path(path, option)


@verb
def explain(
    model: Place, table: Table, *, output: Place, limit: int = 200, **options: Unpack[TableOptions]
) -> Explanation:
    """Write a self-contained page that shows what the model attended to.

    Args:
        model: models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder.
        table: As for predict. With labels, confident mistakes come first.
        output: An .html file.
        limit: The most rows to show.
    """
    at_least_one(limit=limit)
    store, reading, path = store_of(options), reading_of(options), page_path(output, "--output")
    from vistaray.pipelines.inference.tables import table_answers
    from vistaray.pipelines.inputs.tables import table_name
    from vistaray.pipelines.registry.models import open_model

    predictor = open_model(model, store, reading)
    recipe = predictor.bundle.recipe
    answers = table_answers(predictor, table, reading, store, *recipe.roles.shown)
    title = f"What the model saw in {table_name(table)}"
    page, shown = recipe.page(predictor, answers, title, limit)
    storage.write_bytes(path, page)
    return Explanation(shown, path)
