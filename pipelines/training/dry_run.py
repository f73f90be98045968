"""What training would be given, found without Ray, torch or any encoding."""

from collections import Counter
from typing import Any

from vistaray.pipelines import storage
from vistaray.pipelines.features.manifest import remembered_keys, survey
from vistaray.pipelines.inputs import photos, splits
from vistaray.pipelines.inputs.failures import Failures
from vistaray.pipelines.inputs.tables import label_names
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.runtime.console import note

# Up to this much is read, to find damaged files and copies. Past it, photos are only looked for.
READ_PHOTOS = 20_000
READ_REMOTE_PHOTOS = 500
READ_BYTES = 1 << 30
THREADS = 4
PATIENCE_SECONDS = 10  # for a server that is away, where training would wait minutes


def _content_keys(
    request: Request, addresses: list[str], failures: Failures
) -> tuple[dict[str, str], int]:
    """Keys for the reachable photos, and how many of them are known by address only."""
    stamps = survey(addresses, request.reading, failures)
    keys = remembered_keys(request.store, stamps)
    unknown = [address for address in stamps if address not in keys]
    budget = READ_BYTES

    def check(address: str) -> str:
        nonlocal budget
        if budget <= 0:
            return address
        data = photos.fetch(address, request.reading.allow_private_urls)
        budget -= len(data)
        if not data.startswith(photos.NPY_MAGIC):
            photos.upright(data, 1)
        return storage.digest(data)

    is_remote = any("://" in address for address in unknown)
    sample = unknown[: READ_REMOTE_PHOTOS if is_remote else READ_PHOTOS]
    unreadable = []
    for address, key in zip(sample, photos.each(check, sample, THREADS), strict=True):
        if isinstance(key, str):
            keys[address] = key
        else:
            unreadable.append((address, str(key)))
    failures.add(unreadable)
    keys |= {address: address for address in unknown[len(sample) :]}
    return keys, sum(address == key for address, key in keys.items())


def dry_run(request: Request) -> dict[str, Any]:
    examples = request.read()
    rows = examples.rows
    addresses = list(dict.fromkeys(photo for row in rows for photo in row.photos))
    failures = Failures(len(addresses), max_share=1, store=request.store)
    with storage.impatient(PATIENCE_SECONDS):
        keys, unread = _content_keys(request, addresses, failures)
    failures.report()
    if failures.too_many(request.reading.max_unreadable):
        note("That is more than --max-unreadable allows, so training would stop.")
    if unread:
        note(
            f"{unread:,} photos were found but not read, so copies among them would go "
            "unnoticed here."
        )
    known = keys | {address: address for address in failures.reasons}
    sides = splits.assign(rows, known)
    counts = Counter(name.casefold() for row in rows for name in row.labels)
    report: dict[str, Any] = {
        "rows": {name: len(part) for name, part in splits.by_name(sides).items()},
        "classes": {name: counts[name.casefold()] for name in label_names(rows)},
        "leaks": splits.leaks(rows, sides, known),
        "photos": {"reachable": len(keys), "unreadable": failures.count},
    }
    return report | request.recipe.dry_run(request.config, examples, sides)
