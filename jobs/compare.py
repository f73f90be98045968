"""vistaray compare"""

from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import Table, TrainOptions, at_least_one, request_of, verb
from vistaray.jobs.results import Block, Result
from vistaray.jobs.train import DryRun, dry_run_of


@dataclass(repr=False)
class Comparison(Result):
    run_id: str
    rows: dict[str, int]
    seeds: int
    split: str
    variants: dict[str, dict[str, dict[str, float]]]  # variant, score, then "mean" and "std"
    markdown: str
    seconds: dict[str, float]

    def blocks(self) -> list[Block]:
        scored = f"{self.rows[self.split]:,} {self.split} rows"
        return [
            self.markdown,
            f"Percent on {scored}: mean ± standard deviation over {self.seeds} seed(s).",
        ]


@verb
def compare(
    model: str,
    table: Table,
    *,
    seeds: int = 3,
    dry_run: bool = False,
    **options: Unpack[TrainOptions],
) -> Comparison | DryRun:
    """Train the paper's variants and our controls, and print their table. The preset is paper
    unless you name one.

    Args:
        model: vistanet or dman.
        table: As for train.
        seeds: Runs of each variant.
        dry_run: Only check the table, as train does.
    """
    from vistaray.pipelines.runtime.console import Stopwatch

    watch = Stopwatch()
    request = request_of(model, table, options, preset="paper")
    at_least_one(seeds=seeds)
    if dry_run:
        return dry_run_of(request, watch)

    from vistaray.pipelines.training.comparison import MOST_AT_ONCE, compare_variants
    from vistaray.pipelines.training.job import Job

    with Job(request, watch, "compare", runs=MOST_AT_ONCE) as job, watch.stage("train"):
        compared = compare_variants(job, seeds)
    return Comparison(
        run_id=job.run.id,
        rows=job.prepared.report["rows"],
        seeds=seeds,
        split=compared.split,
        variants=compared.variants,
        markdown=compared.markdown,
        seconds=watch.seconds(),
    )
