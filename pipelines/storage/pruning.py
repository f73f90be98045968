"""What the store holds, and clearing out what can be made again. Models are never pruned."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

from vistaray.pipelines import storage
from vistaray.pipelines.storage.scratch import unstage

ABANDONED_SECONDS = 3600


@dataclass
class Part:
    entries: list[storage.Entry] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    @property
    def idle_seconds(self) -> float:
        return time.time() - max(entry.modified for entry in self.entries)


def parts(store: str) -> dict[str, Part]:
    """Each encoder's features, each unfinished run, and each other top-level item."""
    found: dict[str, Part] = defaultdict(Part)
    for entry in storage.listing(store):
        steps = entry.path.removeprefix(f"{store}/").split("/")
        found["/".join(steps[: {"features": 3, "runs": 2}.get(steps[0], 1)])].entries.append(entry)
    return found


def prune(store: str, idle_seconds: float) -> dict[str, int]:
    """Delete what has not been used for that long, and what killed jobs left half written."""
    freed = {}
    for name, part in parts(store).items():
        if not _is_ours(name, part):
            continue
        if part.idle_seconds >= idle_seconds:
            storage.remove(f"{store}/{name}")
            if name.startswith("runs/"):  # a job that was killed also left its copy of the features
                unstage(name.removeprefix("runs/"))
            freed[name] = part.size
            continue
        paths = {entry.path for entry in part.entries}
        for entry in part.entries:
            unlisted = entry.path.endswith(".arrow") and f"{entry.path[:-6]}.keys" not in paths
            if (
                unlisted or entry.path.endswith(".partial")
            ) and time.time() - entry.modified > ABANDONED_SECONDS:
                storage.remove(entry.path)
                freed[name] = freed.get(name, 0) + entry.size
    return freed


def _is_ours(name: str, part: Part) -> bool:
    """--storage may name a folder in which the user keeps a `runs` or `features` of their own."""
    kind, *rest = name.split("/")
    if kind == "unreadable":
        return all(re.search(r"/[0-9a-f]{12}\.csv$", entry.path) for entry in part.entries)
    pattern = {
        "features": r"v\d+/(manifest|.+-(whole|regions|sentences))",
        "runs": r"[0-9a-f]{16}(-\d+)?(\.claim)?",
    }
    return kind in pattern and bool(re.fullmatch(pattern[kind], "/".join(rest)))
