"""vistaray train"""

import os
import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from vistaray.jobs.options import DEFAULT_STORAGE, Table, TrainOptions, request_of, verb
from vistaray.jobs.results import Block, Result, counted, ran_on, score_grid
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.runtime.console import Resources, Stopwatch

if TYPE_CHECKING:
    from vistaray.pipelines.recipes.request import Request


@dataclass(repr=False, kw_only=True)
class Training(Result):
    model: str
    model_uri: str
    alias: str
    run_id: str
    rows: dict[str, int]
    photos: dict[str, int]
    leaks: dict[str, int]
    metrics: dict[str, dict[str, float]]
    baseline: dict[str, float]
    best_epoch: int
    findings: dict[str, dict[str, Any]]  # what validation decided, each with its "summary"
    seconds: dict[str, float]
    next: list[str]
    resources: Resources
    text: dict[str, int] = field(default_factory=dict)
    links: dict[str, int] = field(default_factory=dict)

    def blocks(self) -> list[Block]:
        recipe = recipe_named(self.model)
        scores = self.metrics | {f"baseline: {recipe.trivial_baseline}": self.baseline}
        return [
            f"Rows: {counted(self.rows)}. Photos: {counted(self.photos)}.",
            score_grid(scores, recipe.headline),
            *(found["summary"] for found in self.findings.values()),
            *ran_on(self.resources),
            f"Registered {self.model_uri} as {self.alias}, "
            f"after {self.seconds['total']:.0f} s. Next:",
            *(f"  {command}" for command in self.next),
        ]


@dataclass(repr=False, kw_only=True)
class DryRun(Result):
    rows: dict[str, int]
    classes: dict[str, int]
    leaks: dict[str, int]
    photos: dict[str, int]
    seconds: dict[str, float]
    tags: int | None = None
    links: dict[str, int] | None = None

    def blocks(self) -> list[Block]:
        more = [f"Tags: {self.tags:,}. Links: {counted(self.links)}."] if self.links else []
        return [
            f"Rows: {counted(self.rows)}. Photos: {counted(self.photos)}.",
            f"Duplicates of training rows: {counted(self.leaks)}.",
            *more,
            *([[("class", "rows"), *self.classes.items()]] if self.classes else []),
        ]


def dry_run_of(request: "Request", watch: Stopwatch) -> DryRun:
    from vistaray.pipelines.training.dry_run import dry_run

    return DryRun(**dry_run(request), seconds=watch.seconds())


def next_commands(request: "Request", uri: str) -> list[str]:
    """What to try with a new model. It remembers the columns' names, so they are not repeated."""
    from vistaray.pipelines.registry.database import sqlite_uri

    table = os.fspath(request.table) if isinstance(request.table, str | os.PathLike) else "TABLE"
    options = []
    if request.reading.encoding:
        options += ["--encoding", request.reading.encoding]
    if request.store != os.path.abspath(DEFAULT_STORAGE):
        options += ["--storage", request.store]
    outputs = {"predict": "predictions.jsonl", "explain": "explanations.html"}
    if request.recipe.can_index:
        outputs["index"] = "photo-index"
    commands = [
        ["vistaray", job, uri, table, "--output", output, *options]
        for job, output in outputs.items()
    ]
    if not os.environ.get("MLFLOW_TRACKING_URI") and not request.store.startswith("s3://"):
        database = sqlite_uri(f"{request.store}/mlflow.db")
        commands.append(["mlflow", "ui", "--backend-store-uri", database])
    return [shlex.join(command) for command in commands]


@overload
def train(
    model: str,
    table: Table,
    *,
    dry_run: Literal[False] = False,
    **options: Unpack[TrainOptions],
) -> Training: ...
@overload
def train(
    model: str, table: Table, *, dry_run: Literal[True], **options: Unpack[TrainOptions]
) -> DryRun: ...
@verb
def train(
    model: str, table: Table, *, dry_run: bool = False, **options: Unpack[TrainOptions]
) -> Training | DryRun:
    """Train a model on a table, score it and register it.

    Args:
        model: vistanet rates reviews; dman tags and embeds photos.
        table: CSV, TSV, JSON Lines, JSON or Parquet.
        dry_run: Only report the rows, classes, splits, leaks and unreachable photos.
    """

    watch = Stopwatch()
    request = request_of(model, table, options)
    if dry_run:
        return dry_run_of(request, watch)
    from vistaray.pipelines.training.job import Job
    from vistaray.pipelines.training.publishing import publish

    with Job(request, watch, "train") as job:
        plan = job.plan(job.request.config, "train", test=True)
        with watch.stage("train"):
            trained = job.train(plan, job.run)
        facts = publish(job, plan, trained)
    return Training(
        **facts, next=next_commands(request, facts["model_uri"]), seconds=watch.seconds()
    )
