"""vistaray predict"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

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
from vistaray.pipelines.runtime.console import Resources, Stopwatch


@dataclass(repr=False)
class Prediction(Result):
    rows: int
    output: str
    photos: dict[str, int]
    seconds: dict[str, float]
    resources: Resources

    def blocks(self) -> list[Block]:
        return [*ran_on(self.resources), f"Wrote {self.rows:,} rows to {self.output}."]


@verb
def predict(
    model: Place, table: Table, *, output: Place, **options: Unpack[ComputeOptions]
) -> Prediction:
    """Write one row of predictions for each row of a table, in its order.

    Args:
        model: models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder.
        table: Needs only `text` for vistanet, or `photo` for dman.
        output: A .jsonl, .csv or .parquet file.
    """
    from vistaray.pipelines.storage.outputs import output_apart_from, writer_for

    watch = Stopwatch()
    store = store_of(options)
    path = output_apart_from(table, output, "--output")
    write = writer_for(path)
    from vistaray.pipelines.inference.tables import Inference
    from vistaray.pipelines.registry.models import load_bundle

    inference = Inference(reading_of(options), store, compute_of(options), watch)
    with watch.stage("load"):
        predictor = inference.predictor(load_bundle(model, store))
    result = Prediction(0, path, {"unreadable": 0}, {}, watch.resources)

    def chunks() -> Iterator[list[dict[str, Any]]]:
        for answers in inference.answers(predictor, table):
            result.rows += len(answers.rows)
            result.photos["unreadable"] += len(answers.failures(answers.rows))
            yield predictor.records(answers)

    with watch.stage("predict"):
        write(chunks(), predictor.schema())
    result.seconds = watch.seconds()
    return result
