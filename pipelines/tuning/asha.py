"""ASHA, as sweeps use it."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from vistaray.pipelines.tuning.ledger import Ledger
from vistaray.pipelines.tuning.trial import LAST_EPOCH


class Scheduler(ASHAScheduler):
    def __init__(self, ledger: Ledger) -> None:
        grace = max(2, ledger.config.epochs // 5)
        super().__init__("epoch", "merit", "max", LAST_EPOCH, grace, reduction_factor=2)
        for past in ledger.trials:  # a resumed sweep judges new trials against the earlier ones
            trial: Any = SimpleNamespace(trial_id=f"past-{past.number}")
            self.on_trial_add(trial, trial)  # neither call uses its controller
            for scores in past.history if past.status != "running" else ():
                result = {"epoch": scores["epoch"], "merit": ledger.merit(scores)}
                super().on_trial_result(trial, trial, result)

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(controller, trial, result)
        if trial.config["number"] == 0 and result["epoch"] < LAST_EPOCH:
            return self.CONTINUE  # the preset runs in full: it is what the others have to beat
        return decision
