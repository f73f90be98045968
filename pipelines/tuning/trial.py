"""One trial of a sweep, inside a Ray Tune actor."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray import tune

from vistaray.models.errors import VistarayError
from vistaray.models.metrics import Scores
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.training.launch import launch
from vistaray.pipelines.training.loop import Progress
from vistaray.pipelines.training.worker import Plan, Trained, work
from vistaray.pipelines.tuning.records import (
    BEST_SCORE,
    EPOCH,
    EPOCH_SCORE,
    Ranking,
    proposal_of,
)


@dataclass(frozen=True)
class Setup:
    """What all trials share. It is given anew to a restored sweep, and never saved, because the
    plan refers to objects that end with their Ray session."""

    plan: Plan  # with the preset's settings, and the folder that holds each trial's own
    ranking: Ranking
    workers: int
    rendezvous: str | None
    deadline: float  # trials watch the clock themselves, so that they stop within an epoch too


@dataclass
class _Reporter:
    """Tells Tune how a trial is doing. Where Tune stops the trial, a report does not return."""

    setup: Setup
    epochs: int
    began: float = field(default_factory=time.monotonic)
    start_seconds: float | None = None
    history: list[Scores] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)

    def follow(self, progress: Progress) -> None:
        if self.start_seconds is None:
            self.start_seconds = round(time.monotonic() - self.began, 2)
        for scores in progress["history"][len(self.history) :]:
            self.history.append(scores)
            if len(self.history) < self.epochs:  # stopping after the last would save nothing
                self._report_epoch()
        if time.time() > self.setup.deadline:
            self._report(done=True)

    def end(self, outcome: Trained | VistarayError) -> None:
        if isinstance(outcome, storage.OutageError):  # no fault of this trial: the job must end
            self._report(outage=str(outcome))
        elif isinstance(outcome, VistarayError):
            self._report(done=True, error=str(outcome))
        else:
            self.history = outcome.history
            self.nodes = outcome.nodes
            self._report(done=True, scores=outcome.scores["valid"], device=outcome.device)

    def _report_epoch(self) -> None:
        score = self.setup.ranking.score(self.history[-1])
        if score is None:  # ASHA passes over a result that names no epoch
            self._report()
        else:
            self._report(**{EPOCH: len(self.history), EPOCH_SCORE: score})

    def _report(self, **news: Any) -> None:
        result = {
            EPOCH_SCORE: None,
            BEST_SCORE: self.setup.ranking.best_score(self.history, news.get("scores")),
            "history": list(self.history),
            "start_seconds": self.start_seconds,
            "nodes": self.nodes,
        }
        tune.report(result | news)


def run_trial(proposed: dict[str, Any], setup: Setup) -> None:
    """With one worker the loop runs right here, in an actor that the next trial reuses."""
    trial = proposal_of(proposed)
    try:
        config = changed(setup.plan.config, trial.settings)
    except VistarayError as error:  # settings that are each allowed, but not together
        _Reporter(setup, epochs=0).end(error)
        return
    plan = replace(setup.plan, config=config, folder=f"{setup.plan.folder}/{trial.folder_name}")
    reporter = _Reporter(setup, config.epochs)
    if setup.workers == 1:
        reporter.nodes = [ray.get_runtime_context().get_node_id()]
        outcome = work(plan, reporter.follow)
    else:  # Tune does the restarting. Ray Train's would take back the workers of a stopped trial.
        outcome = launch(plan, setup.workers, setup.rendezvous, reporter.follow, restarts=0)
    reporter.end(outcome)
