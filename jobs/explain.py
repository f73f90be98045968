"""vistaray explain"""

import os
from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import (
    ComputeOptions,
    Place,
    Table,
    at_least_one,
    compute_of,
    reading_of,
    store_of,
    verb,
)
from vistaray.jobs.results import Block, Result, ran_on
from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.runtime.console import Resources
from vistaray.pipelines.storage import output_path


@dataclass(repr=False)
class Explanation(Result):
    rows: int
    output: str
    resources: Resources

    def blocks(self) -> list[Block]:
        return [*ran_on(self.resources), f"Explained {self.rows:,} rows in {self.output}."]


def page_path(path: Place, option: str) -> str:
    if not os.fspath(path).lower().endswith((".html", ".htm")):
        raise InputError(f"{option} {path} must end in .html.")
    return output_path(path, option)


@verb
def explain(
    model: Place,
    table: Table,
    *,
    output: Place,
    limit: int = 200,
    **options: Unpack[ComputeOptions],
) -> Explanation:
    """Write a self-contained page that shows what the model attended to.

    Args:
        model: models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder.
        table: As for predict. With labels, confident mistakes come first. Rows that the
            model saw in training or validation are marked.
        output: An .html file.
        limit: The most rows to show.
    """
    at_least_one(limit=limit)
    store = store_of(options)
    path = page_path(output, "--output")
    from vistaray.pipelines.inference.tables import Inference
    from vistaray.pipelines.inputs.tables import table_name
    from vistaray.pipelines.registry.models import load_bundle

    inference = Inference(reading_of(options), store, compute_of(options))
    predictor = inference.predictor(load_bundle(model, store))
    recipe = predictor.bundle.recipe
    title = f"What the model saw in {table_name(table)}"
    with inference.watch.stage("predict"):
        answers = inference.answers(predictor, table, *recipe.roles.shown)
        page, shown = recipe.page(predictor, answers, title, limit)
    storage.write_bytes(path, page)
    return Explanation(shown, path, inference.watch.resources)
