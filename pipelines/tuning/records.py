"""Tune's trials in our terms, and how they rank."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ray.tune.experiment import Trial

from vistaray.models.config import Config
from vistaray.models.metrics import Scores
from vistaray.pipelines import storage

NUMBER = "trial"  # the one key of a trial's config that is not a setting
PRESET_NUMBER = 0

# Keys of a trial's results. Both scores are the sweep's metric, signed so that more is better.
EPOCH = "epoch"
EPOCH_SCORE = "epoch_score"  # for ASHA, which compares trials at the same epoch
BEST_SCORE = "best_score"  # for Optuna, which learns from what each trial came to

Status = Literal["running", "finished", "stopped", "failed"]  # stopped by ASHA or the time budget


@dataclass
class Record:
    """What is known of one trial."""

    number: int
    settings: dict[str, Any]
    status: Status = "running"
    history: list[Scores] = field(default_factory=list)  # on validation, after each epoch
    scores: Scores | None = None  # on validation, once finished
    error: str | None = None
    id: str = ""  # Tune's
    start_seconds: float | None = None  # from being given an actor to being ready to step
    device: str | None = None  # once finished
    nodes: list[str] = field(default_factory=list)  # of its workers, where they are known

    @property
    def folder_name(self) -> str:
        """A proposal that was lost in a crash may be made again with other settings, which must
        not find its checkpoint."""
        settings = json.dumps(self.settings, sort_keys=True)
        return f"{self.number}-{storage.digest(settings)[:8]}"

    @property
    def last_scores(self) -> Scores:
        if self.scores is not None:
            return self.scores
        return self.history[-1] if self.history else {}


def proposal_of(config: dict[str, Any]) -> Record:
    settings = {key: value for key, value in config.items() if key != NUMBER}
    return Record(config[NUMBER], settings)


def record_of(trial: Trial) -> Record:
    record = proposal_of(trial.config)
    record.id = trial.trial_id
    result = trial.last_result
    record.history = result.get("history", [])
    record.scores = result.get("scores")
    record.error = result.get("error")
    record.start_seconds = result.get("start_seconds")
    record.device = result.get("device")
    record.nodes = result.get("nodes", [])
    if trial.status == Trial.ERROR:
        traceback = str(trial.get_error() or "Its process died.")
        record.error = storage.redacted(traceback.strip().splitlines()[-1])
    if record.error:
        record.status = "failed"
    elif trial.is_finished():
        record.status = "stopped" if record.scores is None else "finished"
    return record


@dataclass(frozen=True)
class Ranking:
    """Orders trials by one metric. No other score ever stands in for it."""

    config: Config
    metric: str

    def score(self, scores: Scores) -> float | None:
        """Signed so that more is better."""
        value = scores.get(self.metric)
        if value is None or math.isnan(value):
            return None
        return float(self.config.oriented(value, self.metric))

    def best_score(self, history: Sequence[Scores], finished: Scores | None) -> float | None:
        """The finished model's score or, for a trial that was stopped, its best epoch's."""
        if finished is not None:
            return self.score(finished)
        scores = (self.score(epoch) for epoch in history)
        return max((score for score in scores if score is not None), default=None)

    def scored(self, records: Iterable[Record]) -> list[tuple[Record, float]]:
        """The trials that ended with a score, each with its best."""
        pairs = []
        for record in records:
            score = self.best_score(record.history, record.scores)
            if record.status in ("finished", "stopped") and score is not None:
                pairs.append((record, score))
        return pairs

    def best(self, records: Iterable[Record]) -> Record | None:
        """The best finished trial or, if none finished, the most promising. The earlier trial
        wins a tie."""

        def place(pair: tuple[Record, float]) -> tuple[bool, float, int]:
            record, score = pair
            return record.status == "finished", score, -record.number

        pairs = self.scored(records)
        return max(pairs, key=place)[0] if pairs else None
