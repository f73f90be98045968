"""A sweep's trials, kept in the store as they happen. This file is all that resuming needs."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from vistaray.pipelines import storage


@dataclass
class Trial:
    number: int
    settings: dict[str, Any]
    status: str = "running"  # then finished, stopped (by ASHA or the time budget) or failed
    history: list[dict[str, float]] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)  # on validation, once finished
    error: str | None = None
    run_id: str | None = None
    start_seconds: float | None = None  # from being given resources to being ready to step


def merit(config: Any, metric: str, scores: dict[str, float]) -> float:
    """More is better. A score that only a finished model has gives way to the epochs' own."""
    metric = metric if metric in scores else config.metric
    return float(config.oriented(scores[metric], metric))


class Ledger:
    def __init__(self, folder: str, config: Any, metric: str) -> None:
        self.path, self.config, self.metric = f"{folder}/trials.json", config, metric
        self.trials = [Trial(**saved) for saved in storage.read_json(self.path) or []]

    def save(self) -> None:
        storage.write_json(self.path, [dataclasses.asdict(trial) for trial in self.trials])

    def merit(self, scores: dict[str, float]) -> float:
        return merit(self.config, self.metric, scores)

    def standing(self, trial: Trial) -> float:
        return self.merit(trial.scores) if trial.scores else max(map(self.merit, trial.history))

    def best(self) -> Trial | None:
        """The best finished trial; if the time ran out before any, the most promising."""
        finished = [trial for trial in self.trials if trial.status == "finished"]
        begun = [trial for trial in self.trials if trial.history and trial.status != "failed"]
        return max(finished or begun, key=self.standing, default=None)
