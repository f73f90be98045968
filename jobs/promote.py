"""vistaray promote"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Unpack

from vistaray.jobs.options import ComputeOptions, Table, compute_of, reading_of, store_of, verb
from vistaray.jobs.results import Block, Result, ran_on
from vistaray.pipelines.runtime.console import Resources

if TYPE_CHECKING:
    from vistaray.pipelines.registry.contest import Verdict


@dataclass(repr=False)
class Promotion(Result):
    promoted: bool
    model_uri: str
    champion: str | None  # after the command
    previous: str | None = None
    metric: str | None = None
    rows: int | None = None
    scores: dict[str, float] = field(default_factory=dict)  # of the "candidate" and the "champion"
    left_out: int | None = None  # rows that one of the two has seen
    interval: list[float] | None = None  # for the candidate's gain
    reason: str | None = None
    dry_run: bool = False
    would_promote: bool = False  # as `promoted`, but also in a dry run
    resources: Resources = field(default_factory=dict)

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [*ran_on(self.resources)]
        if self.scores:
            title = f"{self.metric} on {self.rows:,} unseen rows"
            blocks.append([("", title), *self.scores.items()])
        if self.left_out:
            blocks.append(f"Left out {self.left_out:,} row(s) that one of the two has seen.")
        if self.reason:
            blocks.append(self.reason)
        if self.dry_run and self.would_promote:
            blocks.append(f"{self.model_uri} would become champion. Nothing was changed.")
        else:
            blocks.append(f"{self.champion} {'is now' if self.promoted else 'stays'} champion.")
        if self.previous:
            blocks.append(f"To roll back: vistaray promote {self.previous}")
        return blocks

    def record(self, verdict: "Verdict") -> None:
        self.metric = verdict.metric
        self.rows = verdict.rows
        self.scores = {"candidate": verdict.candidate, "champion": verdict.champion}
        self.left_out = verdict.left_out
        self.interval = list(verdict.interval) if verdict.interval else None
        self.reason = verdict.reason
        self.would_promote = verdict.won


@verb
def promote(
    model: str, *, on: Table | None = None, dry_run: bool = False, **options: Unpack[ComputeOptions]
) -> Promotion:
    """Make a version the champion. Promote models:/NAME@previous to roll back.

    Args:
        model: models:/NAME/3, models:/NAME@challenger or runs:/ID/model.
        on: First score it and the champion on this table's unseen rows, and promote it only if
            a paired bootstrap supports a gain.
        dry_run: Say what would happen, and change nothing.
    """
    from vistaray.pipelines.inference.tables import Inference
    from vistaray.pipelines.registry import models
    from vistaray.pipelines.registry.contest import contest, load_candidate
    from vistaray.pipelines.registry.tracking import Tracker

    store = store_of(options)
    inference = Inference(reading_of(options), store, compute_of(options))
    tracker = Tracker(store)
    version = models.find_version(model, tracker)
    holder = models.champion_of(version.name, tracker)
    candidate = f"models:/{version.name}/{version.version}"
    champion = holder and f"models:/{version.name}/{holder}"
    bundle = load_candidate(candidate, store)

    result = Promotion(False, candidate, champion, dry_run=dry_run)
    result.would_promote = candidate != champion
    if on is not None and champion and result.would_promote:
        rival = models.load_bundle(champion, store)
        with inference.watch.stage("predict"):
            result.record(contest(bundle, rival, on, inference))
        result.resources = inference.watch.resources
    if result.would_promote and not dry_run:
        models.make_champion(version.name, str(version.version), tracker, expected=holder)
        result.promoted = True
        result.champion = candidate
        result.previous = champion
    return result
