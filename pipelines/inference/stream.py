"""A model's answers for a whole table, in order: here, or on Ray Data if it is large."""

from collections.abc import Callable, Generator, Iterable, Iterator

from vistaray.pipelines.inputs.photos import Failures
from vistaray.pipelines.inputs.tables import Reading, Row
from vistaray.pipelines.recipes.predictor import Answers, Predictor, batched
from vistaray.pipelines.runtime.console import Bar

RAY_ABOVE_ROWS = 2000


def answers_for(
    predictor: Predictor,
    rows: Callable[[], Iterable[Row]],
    reading: Reading,
    store: str | None,
    failures: Failures | None = None,
) -> Iterator[Answers]:
    """`rows` is called twice. The first pass finds any bad row before there is work to lose.
    A caller who gives `failures` to add to also reports them."""
    count, photos, example = 0, 0, ""
    for row in rows():
        count, photos = count + 1, photos + len(predictor.photos_of(row))
        example = example or next(iter(predictor.photos_of(row)), "")
    unreadable = failures or Failures(photos, reading.max_unreadable, store)
    if count > RAY_ABOVE_ROWS:
        from vistaray.pipelines.inference.distributed import answers_on_ray

        parts: Generator[Answers, None, None] = answers_on_ray(predictor, rows(), example)
    else:
        parts = (predictor.answer(chunk) for chunk in batched(rows(), predictor.chunk))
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
