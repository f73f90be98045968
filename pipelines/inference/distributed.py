"""Prediction on Ray Data."""

import pickle
from collections.abc import Generator, Iterable
from functools import partial

import pyarrow as pa
import torch

from vistaray.pipelines.features.pool import Step, run_on_ray
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, Loaded, Loader, Predictor, batched
from vistaray.pipelines.runtime.capacity import Compute
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch
from vistaray.pipelines.runtime.process import as_guest

# Ray Data is given this much of the table at a time, which bounds memory however long it is.
WINDOW_ROWS = 100_000
BLOCK_ROWS = 256  # Ray Data spends some milliseconds on each block


def _boxed(value: object) -> pa.Table:
    """Only for the trip through Ray's object store, which pickles its messages anyway."""
    return pa.table({"box": pa.array([pickle.dumps(value)], pa.large_binary())})


def _opened(table: pa.Table) -> list:
    return [pickle.loads(box) for box in table["box"].to_pylist()]


def _feed(loader: Loader, table: pa.Table) -> pa.Table:
    return pa.concat_tables(_boxed((rows, loader(loader.sources(rows)))) for rows in _opened(table))


def _step(bundle: Bundle, allow_private: bool, device: torch.device) -> Step:
    predictor = bundle.predictor(device, allow_private)

    def answer(rows: list[Row], loaded: Loaded) -> Answers:
        parts = [predictor.answer(some, loaded) for some in batched(rows, predictor.chunk)]
        return Answers.joined(parts)

    return lambda table: pa.concat_tables(_boxed(answer(*block)) for block in _opened(table))


def answers_on_ray(
    predictor: Predictor, rows: Iterable[Row], photo: str, compute: Compute | None, watch: Stopwatch
) -> Generator[Answers, None, None]:
    """`photo` is any one of the table's, or empty."""
    factory = partial(_step, predictor.bundle, predictor.allow_private)
    feed = partial(_feed, predictor.loader)
    blocks = map(_boxed, batched(rows, BLOCK_ROWS))
    with as_guest(), Cluster(compute=compute, watch=watch) as cluster:
        cluster.require_visible(photo, f"The photo {photo}")
        for window in batched(blocks, WINDOW_ROWS // BLOCK_ROWS):
            for done in run_on_ray(cluster, window, factory, feed, ordered=True):
                yield from _opened(done)
