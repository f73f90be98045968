"""vistaray evaluate"""

from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import (
    ComputeOptions,
    Place,
    Table,
    compute_of,
    reading_of,
    store_of,
    verb,
)
from vistaray.jobs.results import Block, Result, ran_on
from vistaray.models.errors import InputError
from vistaray.pipelines.runtime.console import Resources


@dataclass(repr=False)
class Evaluation(Result):
    rows: int  # that were scored
    metrics: dict[str, float]
    photos: dict[str, int]
    left_out: int  # rows that the model has seen
    resources: Resources

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [*ran_on(self.resources)]
        blocks.append([("score", f"on {self.rows:,} rows"), *self.metrics.items()])
        if self.left_out:
            blocks.append(
                f"Left out {self.left_out:,} row(s) that the model saw in training or validation."
            )
        return blocks


@verb
def evaluate(model: Place, table: Table, **options: Unpack[ComputeOptions]) -> Evaluation:
    """Score a model on the rows that it has not seen, among the test rows if there is a split.

    Args:
        model: models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder.
        table: With the columns that training takes.
    """
    from vistaray.pipelines.inference.tables import Inference
    from vistaray.pipelines.inputs.tables import table_name
    from vistaray.pipelines.registry.models import load_bundle

    store = store_of(options)
    inference = Inference(reading_of(options), store, compute_of(options))
    predictor = inference.predictor(load_bundle(model, store))
    rows = inference.rows_to_score(predictor.bundle, table, test_only=True)
    with inference.watch.stage("predict"):
        parts = inference.unseen_answers([predictor], [rows])
    if not parts:
        raise InputError(
            f"The model has seen all {len(rows):,} row(s) to score in {table_name(table)}, or rows "
            "like them, in training or validation. Give new rows."
        )
    (answers,) = parts
    scores, count = predictor.scores(answers)
    return Evaluation(
        rows=count,
        metrics=scores,
        photos={"unreadable": len(answers.problems)},
        left_out=len(rows) - len(answers.rows),
        resources=inference.watch.resources,
    )
