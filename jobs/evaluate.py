"""vistaray evaluate"""

from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import Place, Table, TableOptions, reading_of, store_of, verb
from vistaray.jobs.results import Block, Result


@dataclass(repr=False)
class Evaluation(Result):
    rows: int
    metrics: dict[str, float]
    photos: dict[str, int]

    def blocks(self) -> list[Block]:
        return [[("score", f"on {self.rows:,} rows"), *self.metrics.items()]]


@verb
def evaluate(model: Place, table: Table, **options: Unpack[TableOptions]) -> Evaluation:
    """Score a model on a table's test rows, or on all of them if it has no split.

    Args:
        model: models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder.
        table: With the columns that training takes.
    """
    from vistaray.pipelines.inference.tables import all_answers, rows_to_score
    from vistaray.pipelines.registry.models import open_model

    store, reading = store_of(options), reading_of(options)
    predictor = open_model(model, store, reading)
    rows = rows_to_score(predictor.bundle.recipe, table, reading, test_only=True)
    answers = all_answers(predictor, rows, reading, store)
    scores, count = predictor.scores(answers)
    return Evaluation(count, scores, {"unreadable": len(answers.problems)})
