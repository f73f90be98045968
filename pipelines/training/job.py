"""One command's work on one table: its data, its folder in the store and its MLflow run."""

import dataclasses
import json
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vistaray.models.config import Config
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.tables import table_name
from vistaray.pipelines.recipes.prepared import Prepared
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.registry.tracking import Run, Tracker
from vistaray.pipelines.runtime.capacity import Capacity, Share
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Bar, Stopwatch, note
from vistaray.pipelines.runtime.release import code_version
from vistaray.pipelines.storage.claims import TakenError, claimed
from vistaray.pipelines.storage.scratch import staging_folder, unstage
from vistaray.pipelines.training import checkpoints
from vistaray.pipelines.training.launch import launch
from vistaray.pipelines.training.loop import Progress
from vistaray.pipelines.training.worker import Plan, Trained, succeeded

# A light run keeps a card busy for about a quarter of the time.
LIGHT_RUN_GPUS = 0.25


class Job(ExitStack):
    """`purpose` holds the command and its own options. With the data and config it names the
    job's folder, so the same command finds its checkpoints and a changed one never does."""

    def __init__(self, request: Request, watch: Stopwatch, *purpose: Any, runs: int = 1) -> None:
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
        request, watch = self.request, self.watch
        with watch.stage("read"):
            self.examples = request.read()
        storage.check_writable(request.store)
        self.cluster = stack.enter_context(Cluster(request.store, request.compute, watch))
        with watch.stage("start"):
            self.cluster.later = self._all_workers()
            self.tracker = Tracker(request.store)
            self.tracker.check()
        self.prepared = self.prepare(request.config)
        self.data = self.shipped(self.prepared)
        with watch.stage("start"):
            shares = self._all_workers()
            self.cluster.grow(shares, least=shares[: request.workers])

        described = json.dumps(
            [checkpoints.FORMAT, request.name, dataclasses.asdict(request.config), *self.purpose]
        )
        self.key = self._claim(storage.digest(described, self.prepared.identity)[:16], stack)
        self.folder = f"{request.store}/runs/{self.key}"
        self.rendezvous = (
            stack.enter_context(tempfile.TemporaryDirectory()) if self.cluster.private else None
        )
        stack.callback(self._unstage)
        self.run = stack.enter_context(self._tracked())

    @property
    def capacity(self) -> Capacity:
        return self.cluster.start()

    @property
    def share(self) -> Share:
        """What each worker holds, when its run has the job to itself."""
        request, capacity = self.request, self.capacity
        gpus = self.cluster.compute.gpus_per_worker
        many_small = self.runs > 1 and request.workers == 1
        if gpus is None and capacity.gpus and many_small and self.recipe.is_light(request.config):
            gpus = LIGHT_RUN_GPUS
        return capacity.share(request.workers, gpus)

    def side_by_side(self, runs: int) -> tuple[int, Share]:
        """How many of these runs fit at once, and what each of their workers then holds."""
        capacity, workers, gpus = self.capacity, self.request.workers, self.share.gpus
        slots = capacity.gpus / gpus if gpus else capacity.cpus
        at_once = max(1, min(runs, int(slots // workers)))
        return at_once, capacity.share(workers, gpus, at_once)

    def _all_workers(self) -> list[Share]:
        at_once, share = self.side_by_side(self.runs)
        return [share] * (at_once * self.request.workers)

    def prepare(self, config: Config) -> Prepared:
        request = dataclasses.replace(self.request, config=config)
        return self.recipe.prepare(request, self.examples, self.cluster, self.watch)

    def shipped(self, prepared: Prepared) -> Any:
        import ray

        return ray.put((prepared.data, prepared.features))

    def _claim(self, key: str, stack: ExitStack) -> str:
        """While the very same job is running, here or elsewhere, this one takes another folder."""
        for copy in count():
            name = f"{key}-{copy}" if copy else key
            with suppress(Timeout, TakenError), ExitStack() as held:
                # The lock ends with its process, so a job that was killed here resumes at once.
                lock = FileLock(f"{staging_folder(name)}.lock", timeout=0)
                held.enter_context(lock)
                held.callback(Path(lock.lock_file).unlink, missing_ok=True)
                here = f"{socket.gethostname()}:{lock.lock_file}"
                held.enter_context(claimed(f"{self.request.store}/runs/{name}.claim", here))
                stack.push(held.pop_all())
                return name
        raise AssertionError

    def _unstage(self) -> None:
        unstage(self.key)
        if not self.cluster.local:
            with suppress(Exception):  # a node that has gone took its copy with it
                self.cluster.on_every_node(unstage, self.key)

    @contextmanager
    def _tracked(self) -> Iterator[Run]:
        request, marker = self.request, f"{self.folder}/run.json"
        earlier = storage.read_json(marker)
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
        run = self.tracker.start(request.name, params, tags, earlier and earlier["run_id"])
        storage.write_json(marker, {"run_id": run.id})
        with run.watched():
            yield run
        storage.remove(self.folder)

    def plan(
        self, config: Config, name: str, share: Share | None = None, test: bool = False
    ) -> Plan:
        metric = self.recipe.usable_metric(config.metric, self.prepared.data)
        config = dataclasses.replace(config, metric=metric)
        splits = ("valid", "test") if test else ("valid",)
        return Plan(
            config,
            self.data,
            f"{self.folder}/{name}",
            self.key,
            share or self.share,
            self.cluster.local,
            splits,
        )

    def train(self, plan: Plan, run: Run | None = None) -> Trained:
        """With a progress bar, and curves logged to `run` as they come."""
        with Bar("Training", 1, "steps") as bar:

            def show(progress: Progress) -> None:
                history, metric, detail = progress["history"], plan.config.metric, ""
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
