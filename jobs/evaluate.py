"""vistaray evaluate"""

from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import Place, Table, TableOptions, reading_of, store_of, verb
from vistaray.jobs.results import Block, Result
from vistaray.models.errors import InputError


@dataclass(repr=False)
class Evaluation(Result):
    rows: int
    metrics: dict[str, float]
    photos: dict[str, int]
    left_out: int  # rows that the model has seen

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [[("score", f"on {self.rows:,} rows"), *self.metrics.items()]]
        if self.left_out:
            blocks.append(
                f"Left out {self.left_out:,} row(s) that the model saw in training or validation."
            )
        return blocks


@verb
def evaluate(model: Place, table: Table, **options: Unpack[TableOptions]) -> Evaluation:
    """Score a model on the rows that it has not seen: a table's test rows, if it has a split.

    Args:
        model: models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder.
        table: With the columns that training takes.
    """
    from vistaray.pipelines.inference.tables import rows_to_score, unseen_answers
    from vistaray.pipelines.inputs.tables import table_name
    from vistaray.pipelines.registry.models import open_model

    store, reading = store_of(options), reading_of(options)
    predictor = open_model(model, store, reading)
    rows = rows_to_score(predictor.bundle, table, reading, test_only=True)
    parts = unseen_answers([(predictor, rows)], reading, store)
    if not parts:
        raise InputError(
            f"The model saw all {len(rows):,} row(s) of {table_name(table)} that could be scored, "
            "or rows like them, in training or validation. Give new rows."
        )
    (answers,) = parts
    scores, count = predictor.scores(answers)
    return Evaluation(
        count, scores, {"unreadable": len(answers.problems)}, len(rows) - len(answers.rows)
    )
