"""A sweep on Ray Tune: Optuna proposes settings, and ASHA stops the trials that lag."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pyarrow.fs import LocalFileSystem
from ray import tune

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.runtime.console import Bar
from vistaray.pipelines.runtime.process import quiet_libraries
from vistaray.pipelines.storage.scratch import staging_folder
from vistaray.pipelines.training.job import Job
from vistaray.pipelines.training.launch import RESTARTS
from vistaray.pipelines.training.worker import Plan
from vistaray.pipelines.tuning.children import Children
from vistaray.pipelines.tuning.experiment import Experiment
from vistaray.pipelines.tuning.records import Ranking, Record
from vistaray.pipelines.tuning.search import PresetFirstSearch, PresetSparingScheduler
from vistaray.pipelines.tuning.spaces import Space
from vistaray.pipelines.tuning.trial import Setup, run_trial
from vistaray.pipelines.tuning.watcher import Watcher

DEFAULT_CONCURRENT = 4  # with more at once, Optuna has fewer results to learn from
TRIALS_FOLDER = "trials"
# A trial that only starts a Ray Train run holds no CPU, or its workers could wait for ever. Tune
# wants it to hold something.
TOKEN_MEMORY_BYTES = 64 * 2**20


class Sweep:
    def __init__(self, job: Job, space: Space, metric: str) -> None:
        self.job = job
        self.space = space
        self.config = job.request.config
        self.ranking = Ranking(self.config, job.recipe.usable_metric(metric, job.prepared.data))
        self.children = Children(job.tracker, job.run.id)
        self.experiment = Experiment(
            f"{staging_folder(job.key)}/tune/{job.key}", f"{job.folder}/tune.zip"
        )
        self.records: list[Record] = []  # of every trial, in order, once it has run
        self.most_workers = 0  # that ran at once

    def run(self, count: int, seconds: float | None) -> Record:
        """Bring the sweep to `count` trials, and return the best."""
        job = self.job
        workers = job.request.workers
        at_once, share = job.side_by_side(job.runs)
        plan = job.plan(self.config, TRIALS_FOLDER, share)
        setup = Setup(
            plan=replace(plan, ranked_by=self.ranking.metric),
            ranking=self.ranking,
            workers=workers,
            rendezvous=job.rendezvous,
            deadline=math.inf if seconds is None else time.time() + seconds,
        )
        quiet_libraries()
        with Bar("Sweep", count, "trials") as bar:
            watcher = Watcher(setup, self.experiment, self.children, bar, count, at_once)
            with watcher.watching():
                self._tuner(self._trainable(setup), watcher).fit()
        self.records = sorted(watcher.ended.values(), key=lambda record: record.number)
        self.most_workers = watcher.most_training * workers
        for record in self.records:  # any that an outage or a crash left open
            self.children.close(record)
        return self._winner()

    def final_plan(self, winner: Record) -> Plan:
        """Carries on from the winner's checkpoint, and scores the test rows."""
        config = changed(self.config, winner.settings)
        return self.job.plan(config, f"{TRIALS_FOLDER}/{winner.folder_name}", test=True)

    def _trainable(self, setup: Setup) -> Callable[[dict[str, Any]], None]:
        held: dict[str, float] = {"memory": TOKEN_MEMORY_BYTES}
        if setup.workers == 1:
            held = setup.plan.share.resources
        # As a parameter, `run_trial` and so torch are imported after the actor has started. Tune
        # discards an actor that is still starting whenever another falls free, so with short
        # trials a quick start is what lets a node that joined late take part.
        trainable = tune.with_parameters(
            lambda proposed, run: run(proposed), run=partial(run_trial, setup=setup)
        )
        # Tune finds a trainable by its name, which two sweeps of one session must not share.
        trainable.__name__ = f"trial_{self.job.key}"
        return tune.with_resources(trainable, tune.PlacementGroupFactory([held]))

    def _tuner(self, trainable: Callable[[dict[str, Any]], None], watcher: Watcher) -> tune.Tuner:
        folder = self.experiment.folder
        if self.experiment.fetch():
            return self.experiment.restored_tuner(trainable, self.space)
        preset = {key: getattr(self.config, key) for key in self.space}
        return tune.Tuner(
            trainable,
            param_space=self.space,
            tune_config=tune.TuneConfig(
                search_alg=PresetFirstSearch(preset, self.config.seed),
                scheduler=PresetSparingScheduler(self.config.epochs, watcher.take_controller),
                num_samples=watcher.count,
                max_concurrent_trials=watcher.at_once,  # all of these ask for a node at once
                # A Ray Train run ends only with the process that started it.
                reuse_actors=self.job.request.workers == 1,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=folder.name,
                storage_path=str(folder.parent),
                storage_filesystem=LocalFileSystem(),
                failure_config=tune.FailureConfig(max_failures=RESTARTS),
                callbacks=[watcher],
                verbose=0,
            ),
        )

    def _winner(self) -> Record:
        """If the time ran out before any trial had a score, the first that did not fail."""
        unfailed = [record for record in self.records if record.status != "failed"]
        if not unfailed:
            storage.remove(self.experiment.archive)  # the same command then tries them again
            raise VistarayError(f"Every trial failed. The first: {self.records[0].error}")
        return self.ranking.best(unfailed) or unfailed[0]
