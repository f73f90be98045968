"""Optuna's choice of the next settings to try."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import optuna
from optuna.trial import create_trial
from ray.tune.search import Searcher

from vistaray.pipelines.tuning.ledger import Ledger

RANDOM_TRIALS = 5  # before Optuna models the scores


def study_of(ledger: Ledger, space: dict[str, Any]) -> optuna.Study:
    """Built from the ledger each time, so that it is the same after a restart."""
    seed = (ledger.config.seed + len(ledger.trials)) % 2**32
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in ledger.trials:
        if trial.status in ("finished", "stopped") and (trial.history or trial.scores):
            score = ledger.standing(trial)
            with suppress(ValueError):  # the preset may lie outside a user's space
                study.add_trial(
                    create_trial(params=trial.settings, distributions=space, value=score)
                )
    return study


def next_settings(ledger: Ledger, space: dict[str, Any]) -> dict[str, Any]:
    if not ledger.trials:
        return {key: getattr(ledger.config, key) for key in space}
    return study_of(ledger, space).ask(space).params


class Proposals(Searcher):
    """Lets Tune call `suggest`. The ledger holds the results, and all the state there is."""

    def __init__(self, suggest: Callable[[], Any]) -> None:
        super().__init__("epoch", "max")
        self._suggest = suggest

    def suggest(self, trial_id: str) -> Any:
        return self._suggest() or Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass
