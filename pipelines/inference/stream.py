"""A model's answers for a whole table, in order: here, or on Ray Data if it is large."""

from collections.abc import Callable, Generator, Iterable, Iterator

from vistaray.models.devices import device_name
from vistaray.pipelines.inputs.failures import Failures
from vistaray.pipelines.inputs.tables import Reading, Row
from vistaray.pipelines.recipes.predictor import Answers, Predictor, batched
from vistaray.pipelines.runtime.capacity import Compute
from vistaray.pipelines.runtime.console import Bar, Stopwatch

RAY_ABOVE_ROWS = 2000  # fewer are answered in less time than a pool of actors takes to start


def _answers_here(
    predictor: Predictor, rows: Iterable[Row], watch: Stopwatch
) -> Generator[Answers, None, None]:
    watch.ran_on(watch.current, 1, device_name(predictor.device))
    for chunk in batched(rows, predictor.chunk):
        yield predictor.answer(chunk)


def answers_for(
    predictor: Predictor,
    rows: Callable[[], Iterable[Row]],
    reading: Reading,
    store: str | None,
    failures: Failures | None = None,
    compute: Compute | None = None,
    watch: Stopwatch | None = None,
) -> Iterator[Answers]:
    """`rows` is called twice. The first pass finds any bad row before there is work to lose.
    A caller who gives `failures` to add to also reports them."""
    watch = watch or Stopwatch()
    count = 0
    photos = 0
    example = ""
    for row in rows():
        count += 1
        photos += len(predictor.photos_of(row))
        example = example or next(iter(predictor.photos_of(row)), "")
    unreadable = failures or Failures(photos, reading.max_unreadable, store)
    if count > RAY_ABOVE_ROWS:
        from vistaray.pipelines.inference.distributed import answers_on_ray

        parts = answers_on_ray(predictor, rows(), example, compute, watch)
    else:
        parts = _answers_here(predictor, rows(), watch)
    try:
        with Bar("Predicting", count, "rows", quiet_up_to=predictor.chunk) as bar:
            for answers in parts:
                unreadable.add(answers.failures(answers.rows))
                bar.advance(len(answers.rows))
                yield answers
    finally:
        parts.close()
    if failures is None:
        unreadable.report()
