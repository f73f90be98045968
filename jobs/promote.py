"""vistaray promote"""

from dataclasses import dataclass, field
from typing import Unpack

from vistaray.jobs.options import Table, TableOptions, reading_of, store_of, verb
from vistaray.jobs.results import Block, Result


@dataclass(repr=False)
class Promotion(Result):
    promoted: bool
    model_uri: str
    champion: str  # after the command
    previous: str | None = None
    metric: str | None = None
    rows: int | None = None
    scores: dict[str, float] = field(default_factory=dict)  # of the "candidate" and the "champion"

    def blocks(self) -> list[Block]:
        blocks: list[Block] = (
            [[("", f"{self.metric} on {self.rows} unseen rows"), *self.scores.items()]]
            if self.scores
            else []
        )
        blocks.append(f"{self.champion} {'is now' if self.promoted else 'stays'} champion.")
        return (
            [*blocks, f"To roll back: vistaray promote {self.previous}"]
            if self.previous
            else blocks
        )


@verb
def promote(model: str, *, on: Table | None = None, **options: Unpack[TableOptions]) -> Promotion:
    """Make a version the champion. Promote models:/NAME@previous to roll back.

    Args:
        model: models:/NAME/3, models:/NAME@challenger or runs:/ID/model.
        on: First score it and the champion on this table's unseen rows, and promote only a winner.
    """
    from vistaray.pipelines.registry.models import champion_of, find_version, make_champion
    from vistaray.pipelines.registry.tracking import Tracker

    tracker = Tracker(store := store_of(options))
    version = find_version(model, tracker)
    candidate, holder = (
        f"models:/{version.name}/{version.version}",
        champion_of(version.name, tracker),
    )
    champion = holder and f"models:/{version.name}/{holder}"
    result = Promotion(candidate != champion, candidate, champion or candidate)
    if on is not None and champion and result.promoted:
        from vistaray.pipelines.registry.contest import contest

        result.metric, (new, old), result.rows = contest(
            [candidate, champion], on, reading_of(options), store
        )
        result.scores, result.promoted = {"candidate": new, "champion": old}, new > old
    if result.promoted:
        make_champion(version.name, str(version.version), tracker)
        result.champion, result.previous = candidate, champion
    return result
