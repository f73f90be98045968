"""The driver's part in a running sweep: saving it, logging it and ending it on time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import ray
from ray import tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.runtime.console import Bar, note
from vistaray.pipelines.training.launch import release_workers
from vistaray.pipelines.tuning.children import Children
from vistaray.pipelines.tuning.experiment import Experiment, set_limits
from vistaray.pipelines.tuning.records import PRESET_NUMBER, Record, proposal_of, record_of
from vistaray.pipelines.tuning.trial import Setup

_current: ContextVar["Watcher"] = ContextVar("watcher")


def _current_watcher() -> "Watcher":
    return _current.get()


class Watcher(tune.Callback):
    """Acts between Tune's steps. Only there is Tune's state consistent, and only there does an
    error end the job: elsewhere Tune would blame it on a trial."""

    def __init__(
        self,
        shared: Setup,
        experiment: Experiment,
        children: Children,
        bar: Bar,
        count: int,
        at_once: int,
    ) -> None:
        self.shared = shared
        self.experiment = experiment
        self.children = children
        self.bar = bar
        self.count = count
        self.at_once = at_once
        self.controller: TuneController | None = None
        self.ended: dict[str, Record] = {}  # by Tune's id
        self.cleared: set[int] = set()  # the trials whose checkpoints are deleted
        self.reporting: list[Trial] = []  # those with a new result in this step
        self.training: set[str] = set()  # those whose workers are running
        self.most_training = 0
        self.saved_counts = (
            0,
            0,
        )  # the trials proposed and ended, as last saved

    def __reduce__(self) -> tuple[Callable[[], "Watcher"], tuple[()]]:
        """`Tuner.restore` takes no callbacks: it unpickles the old ones. This gives it the watcher
        of the job that restores."""
        return _current_watcher, ()

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        except BaseException:
            self.children.abandon()
            with suppress(Exception):  # the first error is the one to tell
                self._free_resources()
            raise
        finally:
            _current.reset(token)

    def take_controller(self, controller: TuneController) -> None:
        self.controller = controller

    def setup(self, *args: Any, **info: Any) -> None:
        if not self.experiment.resumes:
            return
        if self.controller is None:  # Tune could not restore a single trial
            raise self.experiment.unreadable()
        self.experiment.restore_scheduler(self.controller)
        set_limits(self.controller, self.count, self.at_once)
        self.children.find_earlier()
        for trial in self.controller.get_trials():
            if trial.is_finished():
                self.ended[trial.trial_id] = record_of(trial)
        self._show_leader()

    def on_trial_start(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        if self.shared.workers == 1:  # otherwise they may still be waiting for resources
            self.training.add(trial.trial_id)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Trial, result: Any, **info: Any
    ) -> None:
        self.training.add(trial.trial_id)
        self.reporting.append(trial)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self._release_workers(trial)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self.most_training = max(self.most_training, len(self.training))
        while self.reporting:
            self._follow(self.reporting.pop())
        if time.time() > self.shared.deadline:
            self._end_search(trials)
        ending = [t for t in trials if t.is_finished() and t.trial_id not in self.ended]
        # Saved first, so that whatever MLflow shows as ended is never run again.
        counts = (len(trials), len(self.ended) + len(ending))
        if counts != self.saved_counts:
            self.experiment.save(self._controller())
            self.saved_counts = counts
        for trial in ending:
            self._end(trial)

    def _controller(self) -> TuneController:
        assert self.controller is not None, "Tune adds a trial before its first step ends"
        return self.controller

    def _folder(self, record: Record) -> str:
        return f"{self.shared.plan.folder}/{record.folder_name}"

    def _follow(self, trial: Trial) -> None:
        if outage := trial.last_result.get("outage"):
            raise storage.OutageError(outage)
        record = record_of(trial)
        metric = self.shared.ranking.metric
        has_scores = record.history or record.scores is not None
        if record.number == PRESET_NUMBER and has_scores and metric not in record.last_scores:
            raise InputError(f"--metric {metric}: the validation rows cannot give that score.")
        self.children.log_epochs(record)

    def _end_search(self, trials: list[Trial]) -> None:
        """The running trials stop themselves. Those that wait for a node need not start."""
        controller = self._controller()
        set_limits(controller, len(trials), self.at_once)
        for trial in trials:
            if trial.status == Trial.PENDING:
                controller.stop_trial(trial)

    def _end(self, trial: Trial) -> None:
        record = record_of(trial)
        self.ended[trial.trial_id] = record
        if record.error:
            note(f"Trial {record.number} failed, and the sweep goes on. {record.error}")
        self._release_workers(trial)
        self.children.close(record)
        self._show_leader()

    def _release_workers(self, trial: Trial) -> None:
        self.training.discard(trial.trial_id)
        if self.shared.workers > 1:
            release_workers(self._folder(proposal_of(trial.config)))

    def _show_leader(self) -> None:
        ranking = self.shared.ranking
        leader = ranking.best(self.ended.values())
        detail = ""
        if leader and leader.scores:
            detail = f"best valid {ranking.metric} {leader.scores[ranking.metric]:.4f}"
            self._clear_all_but(leader)
        self.bar.update(len(self.ended), detail)

    def _clear_all_but(self, leader: Record) -> None:
        """Of the trials that have ended, only the leader's checkpoint can still be needed."""
        for record in self.ended.values():
            if record is not leader and record.number not in self.cleared:
                storage.remove(self._folder(record))
                self.cleared.add(record.number)

    def _free_resources(self) -> None:
        """After Ctrl-C, Tune leaves its actors running in a session that may be the caller's."""
        if self.controller is None:
            return
        unended = [t for t in self.controller.get_trials() if t.trial_id not in self.ended]
        for trial in unended:
            if actor := trial.temporary_state.ray_actor:
                ray.kill(actor)
        self.controller.cleanup()
        for trial in unended:
            self._release_workers(trial)
