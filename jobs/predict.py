"""vistaray predict"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

from vistaray.jobs.options import Place, Table, TableOptions, reading_of, store_of, verb
from vistaray.jobs.results import Block, Result


@dataclass(repr=False)
class Prediction(Result):
    rows: int
    output: str
    photos: dict[str, int]
    seconds: dict[str, float]

    def blocks(self) -> list[Block]:
        return [f"Wrote {self.rows:,} rows to {self.output}."]


@verb
def predict(
    model: Place, table: Table, *, output: Place, **options: Unpack[TableOptions]
) -> Prediction:
    """Write one row of predictions for each row of a table, in its order.

    Args:
        model: models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder.
        table: Needs only `text` for vistanet, or `photo` for dman.
        output: A .jsonl, .csv or .parquet file.
    """
    from vistaray.pipelines.runtime.console import Stopwatch
    from vistaray.pipelines.storage.outputs import output_apart_from, writer_for

    watch, store, reading = Stopwatch(), store_of(options), reading_of(options)
    result = Prediction(0, output_apart_from(table, output, "--output"), {"unreadable": 0}, {})
    write = writer_for(result.output)
    from vistaray.pipelines.inference.tables import table_answers
    from vistaray.pipelines.registry.models import open_model

    predictor = open_model(model, store, reading)

    def chunks() -> Iterator[list[dict[str, Any]]]:
        for answers in table_answers(predictor, table, reading, store):
            result.rows += len(answers.rows)
            result.photos["unreadable"] += len(answers.failures(answers.rows))
            yield predictor.records(answers)

    write(chunks(), predictor.schema())
    result.seconds = watch.seconds()
    return result
