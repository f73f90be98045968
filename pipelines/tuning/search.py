"""Tune's Optuna searcher and ASHA, with the preset as a first trial that runs in full."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from optuna.samplers import TPESampler
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from vistaray.pipelines.tuning.records import (
    BEST_SCORE,
    EPOCH,
    EPOCH_SCORE,
    NUMBER,
    PRESET_NUMBER,
)

RANDOM_TRIALS = 5  # before Optuna models the scores
MOST_EPOCHS = 10**6  # ASHA wants a bound, but a trial ends itself, and `epochs` may be searched


class PresetFirstSearch(OptunaSearch):
    """Numbers the trials, and proposes the preset first. `points_to_evaluate` cannot do that:
    Optuna refuses a point that is not among a user's choices."""

    def __init__(self, preset: dict[str, Any], seed: int) -> None:
        sampler = TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        super().__init__(metric=BEST_SCORE, mode="max", sampler=sampler)
        self.preset = preset
        self.numbers: dict[str, int] = {}

    def suggest(self, trial_id: str) -> dict[str, Any]:
        number = self.numbers.setdefault(trial_id, len(self.numbers))
        settings = self.preset if number == PRESET_NUMBER else super().suggest(trial_id)
        assert settings is not None
        return settings | {NUMBER: number}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Optuna wants the scores of epochs only to stop trials, which is ASHA's work."""

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if result is None or "error" in result or result.get(BEST_SCORE) is None:
            result = None
            error = True  # Optuna learns nothing from such a trial
        if self.numbers[trial_id] != PRESET_NUMBER:
            super().on_trial_complete(trial_id, result, error)
        elif result is not None:
            with suppress(ValueError):  # the preset lies outside the user's space
                self.add_evaluated_point(self.preset, result[BEST_SCORE])


class PresetSparingScheduler(ASHAScheduler):
    """Never stops the preset, which is what the other trials have to beat."""

    def __init__(self, epochs: int, on_controller: Callable[[TuneController], None]) -> None:
        """Tune shows its controller to schedulers alone, so this one passes it on."""
        super().__init__(
            time_attr=EPOCH,  # Tune's own count of results starts again when a trial resumes
            metric=EPOCH_SCORE,
            mode="max",
            max_t=MOST_EPOCHS,
            grace_period=max(2, epochs // 5),  # one epoch says too little
            reduction_factor=2,
        )
        self.on_controller = on_controller

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        self.on_controller(tune_controller)

    def on_trial_result(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if trial.config[NUMBER] == PRESET_NUMBER else decision
