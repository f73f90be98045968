"""Making an index, and keeping it in step with its library. Only what it lacks is encoded."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pyarrow as pa

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.inference.saved import write_bundle
from vistaray.pipelines.inference.stream import answers_for
from vistaray.pipelines.inference.tables import Inference
from vistaray.pipelines.inputs.failures import Failures
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers
from vistaray.pipelines.search import changes, layout
from vistaray.pipelines.search.addresses import unsigned
from vistaray.pipelines.search.changes import Changes, Entry
from vistaray.pipelines.search.index import Index, weights_digest
from vistaray.pipelines.search.library import Library, content_number
from vistaray.pipelines.storage.claims import Claim, TakenError, claimed

SEGMENT_ROWS = 32_768


@dataclass(frozen=True)
class Update:
    """What the user asks of an index."""

    rows: Sequence[Row]  # each with one photo
    sync: bool = False
    remove: Sequence[str] = ()


@dataclass(frozen=True)
class Outcome:
    rows: int  # that the index holds now
    photos: dict[str, int]
    moved: int
    removed: int


@contextmanager
def _claimed(folder: str) -> Iterator[Claim]:
    layout.check_output(folder)  # first, since the claim is itself a file in the folder
    with ExitStack() as stack:
        try:
            claim = stack.enter_context(claimed(f"{folder}/{layout.CLAIM}"))
        except TakenError:
            raise VistarayError(
                f"Another job is writing to {folder}. Run the command again once it has ended."
            ) from None
        yield claim


def _open(folder: str, bundle: Bundle, uri: str) -> Index:
    model = {"uri": storage.redacted(uri), "weights": weights_digest(bundle)}
    index = Index.new(folder, model, bundle.shape.tags)
    if index.manifest["model"]["weights"] != model["weights"]:
        raise InputError(
            f"{folder} was made with another model ({index.manifest['model']['uri']}), whose "
            f"embeddings do not compare with this one's. Use {folder}/model, or a new --output."
        )
    if index.published:
        index.check_whole()
        layout.erase_unlisted(folder, index.manifest)  # what a killed job left
    return index


def _copy_model(bundle: Bundle, folder: str) -> None:
    storage.write_bytes(f"{folder}/{layout.MARKER}", b"")
    with tempfile.TemporaryDirectory(prefix="vistaray-") as scratch:
        write_bundle(bundle, scratch)
        storage.copy_folder(scratch, f"{folder}/{layout.MODEL}")


def _in_segments(parts: Iterable[Answers]) -> Iterator[Answers]:
    """The answers for the readable photos, about a segment at a time."""
    waiting = []
    count = 0
    for answers in parts:
        waiting.append(answers.only(answers.arrays["readable"]))
        count += len(waiting[-1].rows)
        if count >= SEGMENT_ROWS:
            yield Answers.joined(waiting)
            waiting = []
            count = 0
    if count:
        yield Answers.joined(waiting)


def _append(index: Index, answers: Answers, library: Library, plan: Changes) -> None:
    ids = [row.id for row in answers.rows]
    addresses = [row.photos[0] for row in answers.rows]
    columns = {
        "id": ids,
        "photo": [unsigned(address) for address in addresses],
        "stamp": [library.stamps[address] for address in addresses],
        "content": [content_number(answers.keys[address]) for address in addresses],
    }
    replaces = [plan.replaces[name] for name in ids if name in plan.replaces]
    index.append(pa.table(columns), answers.arrays["embedding"], answers.arrays["tags"], replaces)


def _with_entries(photos: pa.Table, entries: Sequence[Entry]) -> pa.Table:
    """An index's table of photos, with these entries' ids, addresses and stamps."""
    columns = photos.to_pydict()
    for entry in entries:
        columns["id"][entry.place] = entry.id
        columns["photo"][entry.place] = entry.photo
        columns["stamp"][entry.place] = entry.stamp
    return pa.table(columns, photos.schema)


def _encode(
    bundle: Bundle, rows: Sequence[Row], inference: Inference, failures: Failures
) -> Iterator[Answers]:
    if rows:
        yield from answers_for(
            inference.predictor(bundle),
            lambda: rows,
            inference.reading,
            inference.store,
            failures,
            inference.compute,
            inference.watch,
        )


def update_index(
    folder: str, bundle: Bundle, uri: str, update: Update, inference: Inference
) -> Outcome:
    """Nothing leaves the index until all else has succeeded."""
    with _claimed(folder) as claim:
        index = _open(folder, bundle, uri)
        entries = changes.entries_of(index, len(update.rows))
        changes.give_ids(update.rows)

        known_ids = {entry.id for entry in entries} | {row.id for row in update.rows}
        unwanted = changes.ids_to_remove(update.remove, known_ids)
        leaving = [entry for entry in entries if entry.id in unwanted]
        entries = [entry for entry in entries if entry.id not in unwanted]
        rows = changes.without_removed(update.rows, leaving, unwanted)
        removed = {entry.place for entry in leaving}

        addresses = list(dict.fromkeys(row.photos[0] for row in rows))
        # Failures count against the whole table, and are listed in the store: a list in the index
        # would keep the addresses of photos that have left it.
        failures = Failures(len(addresses), inference.reading.max_unreadable, inference.store)
        indexed = [entry.photo for entry in entries]
        library = Library(addresses, indexed, inference.reading.allow_private_urls, failures)
        rows = changes.without_repeats(rows, library)
        plan = changes.plan(entries, rows, library, update.sync)

        encoded = 0
        for answers in _in_segments(_encode(bundle, plan.to_encode, inference, failures)):
            claim.check()
            if not index.published:
                _copy_model(bundle, folder)
            _append(index, answers, library, plan)
            encoded += len(answers.rows)
        failures.report()

        # Only --remove may empty an index.
        if not index.published or (plan.dropped and len(index) == len(removed | plan.dropped)):
            spared = ", so the index is left as it was" if index.published else ""
            raise InputError(f"No row has a photo that can be read{spared}.")
        if index.manifest["segments"]:
            claim.check()
            index.rewrite(_with_entries(index.photos, plan.entries), removed | plan.dropped)
            index.speed_up()

    unreadable = len(rows) - encoded - plan.unchanged
    counts = {"encoded": encoded, "cached": plan.unchanged, "unreadable": unreadable}
    return Outcome(len(index), counts, plan.moved, len(removed | plan.dropped))
