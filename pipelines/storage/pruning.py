"""What the store holds, and clearing out what can be made again.

Pruning never deletes a model, nor anything that a running job needs.
"""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

from vistaray.pipelines import storage
from vistaray.pipelines.storage import running
from vistaray.pipelines.storage.scratch import staging_folder, unstage

# A file that is half written and this old has no writer any more.
ABANDONED_SECONDS = 3600
# How many steps of a file's path name its part. It is one for the other folders.
PART_DEPTH = {"features": 3, "runs": 2, running.FOLDER: 2}
RUN = r"runs/[0-9a-f]{16}(-\d+)?"
CLAIM = rf"({RUN}|{running.FOLDER}/[0-9a-f]{{32}})\.claim"
FEATURES = r"features/v\d+/(manifest|.+-(whole|regions|sentences))"


@dataclass
class Part:
    entries: list[storage.Entry] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    @property
    def idle_seconds(self) -> float:
        return max(0.0, time.time() - max(entry.modified for entry in self.entries))


@dataclass
class Pruned:
    freed: dict[str, int] = field(default_factory=dict)  # bytes, for each part
    kept: dict[str, str] = field(default_factory=dict)  # why, for each part that was old enough


def parts(store: str) -> dict[str, Part]:
    """Each encoder's features, each unfinished run, each claim, and each other top-level item."""
    found: dict[str, Part] = defaultdict(Part)
    for entry in storage.listing(store):
        steps = entry.path.removeprefix(f"{store}/").split("/")
        name = "/".join(steps[: PART_DEPTH.get(steps[0], 1)])
        found[name].entries.append(entry)
    return dict(found)


def prune(store: str, idle_seconds: float) -> Pruned:
    """Delete what has not been used for that long, and what killed jobs left half written."""
    pruned = Pruned()
    if not _prunable(store):
        return pruned
    with running.keeping_jobs_out(store) as claim:
        found = _prunable(store)
        claims = {name: part for name, part in found.items() if re.fullmatch(CLAIM, name)}
        alive = {name for name, part in claims.items() if running.is_alive(part.entries[0])}
        for name, part in found.items():
            if name in alive:
                continue
            if claim:
                claim.check()
            old_enough = part.idle_seconds >= idle_seconds
            if reason := _reason_to_keep(store, name, part, alive):
                if old_enough:
                    pruned.kept[name] = reason
            elif old_enough:
                _remove(store, name)
                pruned.freed[name] = part.size
            elif leftovers := _half_written(part):
                for entry in leftovers:
                    storage.remove(entry.path)
                pruned.freed[name] = Part(leftovers).size
    return pruned


def _prunable(store: str) -> dict[str, Part]:
    """--storage may name a folder in which the user keeps a `runs` or `features` of their own."""

    def is_ours(name: str, part: Part) -> bool:
        if name == "unreadable":
            return all(re.search(r"/[0-9a-f]{12}\.csv$", entry.path) for entry in part.entries)
        return any(re.fullmatch(pattern, name) for pattern in (RUN, CLAIM, FEATURES))

    return {name: part for name, part in parts(store).items() if is_ours(name, part)}


def _reason_to_keep(store: str, name: str, part: Part, alive: set[str]) -> str | None:
    """`alive` holds the claims of the jobs that are running."""
    if re.fullmatch(CLAIM, name):
        return None
    if not re.fullmatch(RUN, name):
        # Which features a job will come to need is not known until it asks for them.
        return "a job is running" if alive else None
    if f"{name}.claim" in alive:
        return "its job is running"
    if any(entry.path.startswith(f"{store}/{name}/model") for entry in part.entries):
        return "it holds a model that is not registered yet"
    return None


def _remove(store: str, name: str) -> None:
    storage.remove(f"{store}/{name}")
    if re.fullmatch(RUN, name):
        # A killed job also left its copy of the features. The same job may be using that copy,
        # with another store.
        key = name.removeprefix("runs/")
        if not running.is_locked(f"{staging_folder(key)}.lock"):
            unstage(key)


def _half_written(part: Part) -> list[storage.Entry]:
    """Drafts, and shards whose keys were never written."""
    paths = {entry.path for entry in part.entries}

    def is_unfinished(path: str) -> bool:
        if path.endswith(".arrow"):
            return f"{path.removesuffix('.arrow')}.keys" not in paths
        return path.endswith(".partial")

    before = time.time() - ABANDONED_SECONDS
    return [e for e in part.entries if is_unfinished(e.path) and e.modified < before]
