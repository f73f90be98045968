"""Whether a candidate is better than the champion, judged on rows that neither has seen."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inference.saved import read_bundle
from vistaray.pipelines.inference.tables import Inference
from vistaray.pipelines.inputs.columns import MissingColumnError
from vistaray.pipelines.inputs.likeness import Marks, marks_of
from vistaray.pipelines.inputs.records import Table
from vistaray.pipelines.inputs.tables import Row, table_name
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, CommonScore
from vistaray.pipelines.registry.models import model_folder

CONFIDENCE = 0.95
RESAMPLES = 1000  # which leaves 25 beyond each end of the interval
# A bootstrap knows only the rows that it is given. From a handful that all favour one model, it
# would conclude that every row does.
FEWEST_ROWS = 20


@dataclass(frozen=True)
class Verdict:
    metric: str
    candidate: float
    champion: float
    rows: int  # behind the scores
    left_out: int  # because one of the models has seen them
    # For the candidate's gain, which is positive if it is better. None if the rows are too few.
    interval: tuple[float, float] | None

    @property
    def won(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    @property
    def reason(self) -> str:
        if self.interval is None:
            return f"That is too few to tell: a gain needs at least {FEWEST_ROWS} different rows."
        low, high = self.interval
        conclusion = "It is above zero." if self.won else "That does not show a gain."
        return (
            f"The {CONFIDENCE:.0%} interval for the candidate's gain is {low:+.3f} to {high:+.3f}. "
            + conclusion
        )


def load_candidate(uri: str, store: str) -> Bundle:
    """Refuses a version that could not be loaded or served."""
    with model_folder(uri, store) as folder:
        if not os.path.isfile(f"{folder}/MLmodel"):  # which MLflow reads, and `read_bundle` not
            raise InputError(f"{uri} cannot be promoted: its file MLmodel is missing.")
        return read_bundle(folder)


def _copies(answers: Answers, counted: np.ndarray) -> Ragged:
    """The places of the counted rows, in sets of copies, ordered by content and not by place."""
    places: dict[Marks, list[int]] = {}
    for place in np.flatnonzero(counted).tolist():
        places.setdefault(marks_of(answers.rows[place], answers.keys), []).append(place)
    return Ragged.of(places[marks] for marks in sorted(places))


def gain_interval(score: CommonScore, copies: Ragged, sign: float) -> tuple[float, float] | None:
    """A paired bootstrap: both models are scored on each resample. Copies of a row are drawn
    together, since they are no further evidence. `sign` is -1 if a lower score is better."""
    if len(copies) < FEWEST_ROWS:
        return None
    random = np.random.default_rng(0)  # the same table always gets the same verdict
    gains = []
    for _ in range(RESAMPLES):
        drawn = random.integers(len(copies), size=len(copies))
        candidate, champion = score.of(copies.take(drawn).values)
        gains.append(sign * (candidate - champion))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(gains, [tail, 1 - tail]).tolist()
    return low, high


def _rows(bundle: Bundle, rival: Bundle, table: Table, inference: Inference) -> list[Row]:
    """By the model's own column names or, if the table lacks those, by its rival's."""
    try:
        return inference.rows_to_score(bundle, table)
    except MissingColumnError:
        return inference.rows_to_score(replace(bundle, columns=rival.columns), table)


def _truths(rows: Sequence[Row]) -> list[tuple[object, ...]]:
    return [(row.where, row.labels, row.tags) for row in rows]


def contest(candidate: Bundle, champion: Bundle, table: Table, inference: Inference) -> Verdict:
    if candidate.config.model != champion.config.model:
        raise InputError(
            f"The candidate is a {candidate.config.model} model and the champion a "
            f"{champion.config.model} model: different kinds of model cannot be compared."
        )
    name = table_name(table)
    rows = _rows(candidate, champion, table, inference)
    champions_rows = _rows(champion, candidate, table, inference)
    if _truths(rows) != _truths(champions_rows):
        raise InputError(
            f"The two models take their labels or tags from different columns of {name}. "
            "Name the one to judge by with --column."
        )
    predictors = [inference.predictor(candidate), inference.predictor(champion)]
    parts = inference.unseen_answers(predictors, [rows, champions_rows])
    if not parts:
        raise InputError(
            f"Every row of {name}, or one like it, was used to train one of the two models. "
            "Give new rows."
        )
    score = candidate.recipe.common_score(predictors, parts)
    if not score.counted.any():
        raise InputError(f"No unseen row of {name} can be scored by {score.metric}.")
    scores = score.of(np.flatnonzero(score.counted))
    sign = candidate.config.oriented(1, score.metric)
    return Verdict(
        metric=score.metric,
        candidate=scores[0],
        champion=scores[1],
        rows=int(score.counted.sum()),
        left_out=len(rows) - len(parts[0].rows),
        interval=gain_interval(score, _copies(parts[0], score.counted), sign),
    )
