"""Having the autoscaler start nodes, and waiting for them."""

import time
import uuid
from collections.abc import Sequence

from vistaray.pipelines.runtime.capacity import Node, Share
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.runtime.ray_private import NodeRequest

# Once work could begin, the other nodes get this long. The autoscaler looks at requests every
# five seconds, so by then it has also seen ours.
GRACE_SECONDS = 12
LOOK_EVERY_SECONDS = 0.5
REMIND_EVERY_SECONDS = 60


def running_nodes() -> list[Node]:
    import ray

    return [Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def _total(shares: Sequence[Share]) -> Share:
    return Share(sum(share.cpus for share in shares), sum(share.gpus for share in shares))


def _is_up(shares: Sequence[Share]) -> bool:
    there = Node.total(running_nodes())
    needed = _total(shares)
    return there.cpus >= needed.cpus and there.gpus >= needed.gpus


def covering(one: Sequence[Share], other: Sequence[Share]) -> list[Share]:
    """Enough for two stages that run one after the other: `one`, and what `other` needs more.
    A single CPU too many could start another node, and perhaps one with a GPU."""
    shares = list(one)
    spare = _total(one)
    for share in other:
        lacking = Share(max(share.cpus - spare.cpus, 0), max(share.gpus - spare.gpus, 0))
        spare = Share(max(spare.cpus - share.cpus, 0), max(spare.gpus - share.gpus, 0))
        if lacking.resources:
            shares.append(lacking)
    return shares


def grow(wanted: Sequence[Share], least: Sequence[Share]) -> None:
    """Ask for all of `wanted` at once, so that its nodes boot side by side, and wait until work
    can begin on `least`. From then on, the work's own demand keeps the nodes."""
    if _is_up(wanted):
        return
    total = _total(wanted)
    asked = f"{total.cpus:g} CPU(s) and {total.gpus:g} GPU(s)"
    note(f"Asking the autoscaler for {asked}.")
    request = NodeRequest(f"vistaray-{uuid.uuid4().hex}")
    reminded_at = time.monotonic()
    blocked_at = time.monotonic()  # the last time that work could not begin
    try:
        while not _is_up(wanted) and time.monotonic() - blocked_at < GRACE_SECONDS:
            request.send([share.resources for share in wanted])
            time.sleep(LOOK_EVERY_SECONDS)
            if not _is_up(least):
                blocked_at = time.monotonic()
            if time.monotonic() - reminded_at > REMIND_EVERY_SECONDS:
                note(f"Still waiting for nodes with {asked}. `ray status` shows why.")
                reminded_at = time.monotonic()
    finally:
        request.withdraw()
