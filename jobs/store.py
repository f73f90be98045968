"""vistaray store"""

from dataclasses import dataclass
from typing import Literal, Unpack

from vistaray.jobs.options import Duration, StorageOptions, seconds_of, store_of, verb
from vistaray.jobs.results import Block, Result
from vistaray.models.errors import InputError


@dataclass(repr=False)
class StoreSize(Result):
    storage: str
    bytes: int
    parts: dict[str, int]
    freed: dict[str, int] | None = None
    kept: dict[str, str] | None = None  # why, for each part that was old enough to be pruned

    def blocks(self) -> list[Block]:
        parts = self.parts | {"total": self.bytes}
        sizes = [(name, f"{size / 1e6:,.1f}") for name, size in parts.items()]
        table: Block = [(self.storage, "MB"), *sizes]
        if self.freed is None:
            return [table]
        kept = [f"Kept {name}, because {reason}." for name, reason in (self.kept or {}).items()]
        outcome = (
            f"Freed {sum(self.freed.values()) / 1e6:,.1f} MB. "
            "A shorter --older-than frees more; 0 frees all that can be made again."
        )
        return [table, *kept, outcome]


@verb
def store(
    action: Literal["size", "prune"],
    *,
    older_than: Duration = "30d",
    **options: Unpack[StorageOptions],
) -> StoreSize:
    """Show the store's size, or prune its unused features and unfinished runs. Models are kept,
    and so is all that a running job needs.

    Args:
        action: size or prune.
        older_than: Prune what has not been used for this long.
    """
    from vistaray.pipelines.storage import pruning

    if action not in ("size", "prune"):
        raise InputError(f"store takes size or prune, not {action!r}.")
    folder = store_of(options)
    pruned = None
    if action == "prune":
        pruned = pruning.prune(folder, seconds_of(older_than, "--older-than"))
    sizes = {name: part.size for name, part in pruning.parts(folder).items()}
    result = StoreSize(folder, sum(sizes.values()), sizes)
    if pruned:
        result.freed = pruned.freed
        result.kept = pruned.kept
    return result
