"""One command's work on one table: its data, its folder in the store and its MLflow run."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import ray

from vistaray.models.config import Config
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import build_config
from vistaray.pipelines.inputs.tables import table_name
from vistaray.pipelines.recipes.prepared import Prepared
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.registry.tracking import Run, Tracker
from vistaray.pipelines.runtime.capacity import Capacity, Share
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Bar, Stopwatch, note
from vistaray.pipelines.runtime.release import code_version
from vistaray.pipelines.storage.running import in_use
from vistaray.pipelines.storage.scratch import unstage
from vistaray.pipelines.training.launch import launch
from vistaray.pipelines.training.loop import Progress
from vistaray.pipelines.training.released_runs import released_runs
from vistaray.pipelines.training.resuming import claimed_folder, job_key, record_code_version
from vistaray.pipelines.training.worker import Plan, Trained, succeeded

# A light run keeps a card busy for about a quarter of the time.
LIGHT_RUN_GPUS = 0.25


class Job(ExitStack):
    """`purpose` holds the command and its own options. With the data and config it names the
    job's folder, so the same command finds its checkpoints and a changed one never does."""

    def __init__(self, request: Request, watch: Stopwatch, *purpose: object, runs: int = 1) -> None:
        """`runs` is the most that will go side by side."""
        super().__init__()
        self.request = request
        self.recipe = request.recipe
        self.watch = watch
        self.purpose = purpose
        self.runs = runs

    def __enter__(self) -> "Job":
        with ExitStack() as stack:
            self._open(stack)
            self.push(stack.pop_all())
        return self

    def _open(self, stack: ExitStack) -> None:
        request = self.request
        watch = self.watch
        with watch.stage("read"):
            self.examples = request.read()
        storage.check_writable(request.store)
        stack.enter_context(in_use(request.store))
        self.cluster = stack.enter_context(Cluster(request.store, request.compute, watch))
        with watch.stage("start"):
            self.cluster.later = self._all_workers()
            self.tracker = Tracker(request.store)
            self.tracker.check()
        key = self._adopt_released_run() or self._prepare_as_asked()
        self.data = self.shipped(self.prepared)
        self.run_folder = stack.enter_context(claimed_folder(request.store, key))
        self.key = self.run_folder.key
        self.folder = self.run_folder.path
        self.rendezvous = None
        if self.cluster.private:
            self.rendezvous = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(self._unstage)
        self.run = stack.enter_context(self._tracked())
        with watch.stage("start"):
            shares = self._all_workers()
            self.cluster.grow(shares, least=shares[: request.workers])

    def _prepare_as_asked(self) -> str:
        """Returns the job's key."""
        config = self.request.config
        self.prepared = self.prepare(config)
        return job_key(self.request.name, dataclasses.asdict(config), self.purpose, self.prepared)

    def _adopt_released_run(self) -> str | None:
        """If 0.1.0 left this very job unfinished, take its settings, and return its key."""
        if self.request.fresh or self.purpose != ("train",):
            return None
        for found in released_runs(self.request, self.tracker):
            settings = self.recipe.upgraded_settings(found.settings)
            config = build_config(self.recipe.config_type, settings)
            request = dataclasses.replace(self.request, config=config)
            examples = request.read(in_table_order=True)
            prepared = self.recipe.prepare(request, examples, self.cluster, self.watch)
            if prepared.fingerprint == found.fingerprint:
                self.request = request
                self.examples = examples
                self.prepared = prepared
                return found.key
        return None

    @property
    def capacity(self) -> Capacity:
        return self.cluster.start()

    @property
    def share(self) -> Share:
        """What each worker holds, when its run has the job to itself."""
        request = self.request
        capacity = self.capacity
        gpus = self.cluster.compute.gpus_per_worker
        many_small = self.runs > 1 and request.workers == 1
        if gpus is None and capacity.gpus and many_small and self.recipe.is_light(request.config):
            gpus = LIGHT_RUN_GPUS
        return capacity.share(request.workers, gpus)

    def side_by_side(self, runs: int) -> tuple[int, Share]:
        """How many of these runs fit at once, and what each of their workers then holds."""
        capacity = self.capacity
        workers = self.request.workers
        gpus = self.share.gpus
        slots = capacity.gpus / gpus if gpus else capacity.cpus
        at_once = max(1, min(runs, int(slots // workers)))
        return at_once, capacity.share(workers, gpus, at_once)

    def _all_workers(self) -> list[Share]:
        at_once, share = self.side_by_side(self.runs)
        return [share] * (at_once * self.request.workers)

    def prepare(self, config: Config) -> Prepared:
        request = dataclasses.replace(self.request, config=config)
        return self.recipe.prepare(request, self.examples, self.cluster, self.watch)

    def shipped(self, prepared: Prepared) -> ray.ObjectRef:

        return ray.put((prepared.data, prepared.features))

    def _unstage(self) -> None:
        unstage(self.key)
        if not self.cluster.local:
            with suppress(Exception):  # a node that has gone took its copy with it
                self.cluster.on_every_node(unstage, self.key)

    @contextmanager
    def _tracked(self) -> Iterator[Run]:
        request = self.request
        if request.fresh:
            self.run_folder.start_over(self.tracker)
        earlier = self.run_folder.run_id()
        if earlier:
            note(f"Resuming from {self.folder}.")
        tags = {
            "command": self.purpose[0],
            "model": request.config.model,
            "table": table_name(request.table),
            "data_fingerprint": self.prepared.fingerprint,
            "code_version": code_version(),
        }
        params = dataclasses.asdict(request.config) | {"workers": request.workers}
        run = self.tracker.start(request.name, params, tags, earlier)
        self.run_folder.remember(run)
        with run.watched():
            self.code_version = record_code_version(run) if earlier else code_version()
            yield run
        self.run_folder.claim.check()
        storage.remove(self.folder)

    def plan(
        self, config: Config, name: str, share: Share | None = None, test: bool = False
    ) -> Plan:
        metric = self.recipe.usable_metric(config.metric, self.prepared.data)
        config = dataclasses.replace(config, metric=metric)
        splits = ("valid", "test") if test else ("valid",)
        return Plan(
            config=config,
            data=self.data,
            folder=f"{self.folder}/{name}",
            job=self.key,
            share=share or self.share,
            local=self.cluster.local,
            splits=splits,
        )

    def train(self, plan: Plan, run: Run | None = None) -> Trained:
        """With a progress bar, and curves logged to `run` as they come."""
        with Bar("Training", 1, "steps") as bar:

            def show(progress: Progress) -> None:
                self.run_folder.claim.check()
                history = progress["history"]
                metric = plan.config.metric
                detail = ""
                if history:
                    detail = f"epoch {len(history)}, valid {metric} {history[-1][metric]:.3f}"
                bar.total = progress["steps"]
                bar.update(progress["step"], detail)
                if run:
                    run.log_curves(history, patient=True)

            trained = succeeded(launch(plan, self.request.workers, self.rendezvous, show))
        nodes = trained.nodes
        self.watch.ran_on(self.watch.current, len(nodes), trained.device, len(set(nodes)))
        return trained
