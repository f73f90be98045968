"""Running a stored model over a user's table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from vistaray.models.errors import InputError
from vistaray.pipelines.inference.stream import answers_for
from vistaray.pipelines.inputs.records import Table
from vistaray.pipelines.inputs.tables import Reading, Row, read_rows, stream_rows, table_name
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, Predictor
from vistaray.pipelines.runtime.capacity import Compute
from vistaray.pipelines.runtime.console import Stopwatch, note


@dataclass(frozen=True)
class Inference:
    """How one command reads its table, and what it runs on."""

    reading: Reading
    store: str | None  # where to list unreadable photos
    compute: Compute = field(default_factory=Compute)
    watch: Stopwatch = field(default_factory=Stopwatch)

    def predictor(self, bundle: Bundle) -> Predictor:
        return bundle.predictor(self.compute.device(), self.reading.allow_private_urls)

    def _answers(
        self, predictor: Predictor, rows: Callable[[], Iterable[Row]]
    ) -> Iterator[Answers]:
        return answers_for(
            predictor, rows, self.reading, self.store, compute=self.compute, watch=self.watch
        )

    def answers(self, predictor: Predictor, table: Table, *also: str) -> Iterator[Answers]:
        """For every row, in order. `also` names roles to read besides the model's inputs."""
        bundle = predictor.bundle
        columns = bundle.recipe.roles.to_predict(bundle.reading(self.reading), also)
        return self._answers(predictor, lambda: stream_rows(table, columns, self.reading.encoding))

    def rows_to_score(self, bundle: Bundle, table: Table, test_only: bool = False) -> list[Row]:
        columns = bundle.recipe.roles.to_score(bundle.reading(self.reading))
        rows = read_rows(table, columns, self.reading.encoding)
        if test_only and any(row.split for row in rows):
            rows = [row for row in rows if row.split == "test"]
            if not rows:
                raise InputError(
                    f"{table_name(table)} has a split column but no test rows. "
                    "To score all rows that the model has not seen, add --column split=none."
                )
        return bundle.recipe.rows_to_score(rows)

    def _all_answers(self, predictor: Predictor, rows: Sequence[Row]) -> Answers:
        parts = []
        for answers in self._answers(predictor, lambda: rows):
            answers.arrays.pop("embedding", None)  # no score reads it
            parts.append(answers)
        return Answers.joined(parts)

    def unseen_answers(
        self, predictors: Sequence[Predictor], tables: Sequence[Sequence[Row]]
    ) -> list[Answers]:
        """Each model's answers for the rows that none of them saw in training or validation, or
        an empty list if there are none. `tables` holds the same rows, as each model reads them."""
        seen = np.zeros(len(tables[0]), bool)
        for predictor, rows in zip(predictors, tables, strict=True):
            seen |= predictor.bundle.memory.knows_wording(rows)
        if seen.all():
            return []
        parts = [
            self._all_answers(predictor, list(compress(rows, ~seen)))
            for predictor, rows in zip(predictors, tables, strict=True)
        ]
        unseen = np.ones(len(parts[0].rows), bool)
        for predictor, answers in zip(predictors, parts, strict=True):
            unseen &= ~predictor.trained_on(answers)
        only_exact = any(predictor.bundle.memory.only_exact for predictor in predictors)
        if only_exact and any(row.text for row in tables[0]):
            note(
                "A model saved by 0.1.0 knows a review only by its exact words and all its photos, "
                "so one that has been edited, or has lost a photo, may pass for unseen."
            )
        return [answers.only(unseen) for answers in parts] if unseen.any() else []
