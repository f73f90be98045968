"""One trial of a sweep, inside a Ray Tune actor."""

import json
import time
from typing import Any

from ray import tune

from vistaray.models.errors import VistarayError
from vistaray.pipelines.training.launch import launch
from vistaray.pipelines.training.worker import Plan, work
from vistaray.pipelines.tuning.ledger import merit

LAST_EPOCH = 10**6  # reporting this ends a trial


def run_trial(settings: dict[str, Any]) -> None:
    """With one worker the loop runs right here, in an actor that the next trial reuses."""
    plan: Plan = settings["plan"]
    history: list[dict[str, float]] = []
    ready: list[float] = []

    def report(epoch: int, **more: Any) -> None:
        news = {"history": history, "ready": min(ready, default=0)} | more
        score = merit(plan.config, settings["metric"], history[-1]) if history else 0
        tune.report({"epoch": epoch, "merit": score, "news": json.dumps(news)})

    def follow(progress: dict[str, Any]) -> None:
        ready.append(time.time())
        for scores in progress["history"][len(history) :]:
            history.append(scores)
            if len(history) < plan.config.epochs:  # stopping after the last would save nothing
                report(len(history))
        if time.time() > settings["deadline"]:
            report(LAST_EPOCH)

    if settings["workers"] == 1:
        outcome = work(plan, follow)
    else:  # Tune does the restarting. Ray Train's would take back the workers of a stopped trial.
        outcome = launch(plan, settings["workers"], settings["meet"], follow, restarts=0)
    if isinstance(outcome, VistarayError):
        report(LAST_EPOCH, error=str(outcome))
    else:
        report(LAST_EPOCH, scores=outcome.scores["valid"])
