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

    def blocks(self) -> list[Block]:
        sizes = [
            (name, f"{size / 1e6:,.1f}")
            for name, size in (self.parts | {"total": self.bytes}).items()
        ]
        if self.freed is None:
            return [[(self.storage, "MB"), *sizes]]
        outcome = (
            f"Freed {sum(self.freed.values()) / 1e6:,.1f} MB. "
            "A shorter --older-than frees more; 0 frees all that can be made again."
        )
        return [[(self.storage, "MB"), *sizes], outcome]


@verb
def store(
    action: Literal["size", "prune"],
    *,
    older_than: Duration = "30d",
    **options: Unpack[StorageOptions],
) -> StoreSize:
    """Show the store's size, or prune its unused features and unfinished runs. Models are kept.

    Args:
        action: size or prune.
        older_than: Prune what has not been used for this long.
    """
    from vistaray.pipelines.storage import pruning

    if action not in ("size", "prune"):
        raise InputError(f"store takes size or prune, not {action!r}.")
    folder = store_of(options)
    freed = (
        pruning.prune(folder, seconds_of(older_than, "--older-than")) if action == "prune" else None
    )
    sizes = {name: part.size for name, part in pruning.parts(folder).items()}
    return StoreSize(folder, sum(sizes.values()), sizes, freed)
