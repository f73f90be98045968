"""Adding a table's photos to an index, encoding only those that it lacks."""

import os
import tempfile
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from vistaray.models.devices import best_device
from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.features.manifest import survey
from vistaray.pipelines.inference.saved import write_bundle
from vistaray.pipelines.inference.stream import answers_for
from vistaray.pipelines.inputs import photos, splits
from vistaray.pipelines.inputs.photos import Failures
from vistaray.pipelines.inputs.tables import Reading, Row, positions_by_id
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers
from vistaray.pipelines.search.index import Index

SEGMENT_ROWS = 32_768


def _open(folder: str, bundle: Bundle, uri: str) -> Index:
    weights = storage.digest(
        *(np.ascontiguousarray(bundle.weights[k]).tobytes() for k in sorted(bundle.weights))
    )
    if os.path.isfile(folder):
        raise InputError(f"--output {folder} is a file. An index is a folder.")
    index = Index.new(folder, {"uri": storage.redacted(uri), "weights": weights}, bundle.shape.tags)
    if index.manifest["model"]["weights"] != weights:
        raise InputError(
            f"{folder} was made with another model ({index.manifest['model']['uri']}), whose "
            f"embeddings do not compare with this one's. Use {folder}/model, or a new --output."
        )
    if not index.published:
        if (there := storage.read_json(f"{folder}/model/vistaray.json")) and not storage.is_file(
            f"{folder}/model/.index"
        ):
            raise InputError(
                f"{folder}/model already holds a {there['model']} model. Choose another --output."
            )
        storage.write_bytes(f"{folder}/model/.index", b"")
        with tempfile.TemporaryDirectory(prefix="vistaray-") as scratch:
            write_bundle(bundle, scratch)
            storage.copy_folder(scratch, f"{folder}/model")
    return index


def _lacking(
    index: Index, rows: Sequence[Row], stamps: dict[str, str], reading: Reading
) -> tuple[list[Row], dict[str, int]]:
    """The rows to encode, and for those whose file has changed, the place that they replace."""
    if not len(index):
        return list(rows), {}
    places = {name: place for place, name in enumerate(index.photos["id"].to_pylist())}
    todo, replaces = [], {}
    for row in rows:
        if row.id in places:
            (address,), (held,) = row.photos, index.photos.slice(places[row.id], 1).to_pylist()
            if stamps[address] and stamps[address] == held["stamp"]:
                continue
            (key,) = photos.each(
                lambda a: storage.digest(photos.fetch(a, reading.allow_private_urls)), [address]
            )
            if (
                isinstance(key, str)
                and splits.identities([row], {address: key})[0] == held["content"]
            ):
                continue
            if address != held["photo"]:
                raise InputError(
                    f"{row.where}: the index already has id {row.id!r}, for another photo "
                    f"({storage.redacted(held['photo'])}). Give the new photo an id of its own."
                )
            replaces[row.id] = places[row.id]
        todo.append(row)
    return todo, replaces


def add_photos(
    folder: str, bundle: Bundle, uri: str, rows: Sequence[Row], reading: Reading
) -> tuple[Index, dict[str, int]]:
    positions_by_id(rows, "An index needs every id to be different.")
    addresses = list(dict.fromkeys(photo for row in rows for photo in row.photos))
    failures = Failures(len(addresses), reading.max_unreadable, folder)
    stamps = survey(addresses, reading, failures)
    failures.report()
    present = [row for row in rows if row.photos and row.photos[0] in stamps]
    index = _open(folder, bundle, uri)
    todo, replaces = _lacking(index, present, stamps, reading)

    def flush(parts: list[Answers]) -> int:
        done = Answers.joined(parts)
        done = done.only(done.arrays["seen"])
        if done.rows:
            ids, places = [row.id for row in done.rows], [row.photos[0] for row in done.rows]
            columns = {
                "id": ids,
                "photo": places,
                "stamp": [stamps[a] for a in places],
                "content": done.arrays["identity"],
            }
            index.append(
                pa.table(columns),
                done.arrays["embedding"],
                done.arrays["tags"],
                [replaces[i] for i in ids if i in replaces],
            )
        parts.clear()
        return len(done.rows)

    predictor = bundle.predictor(best_device(), reading.allow_private_urls)
    encoded, waiting = 0, []
    for answers in answers_for(predictor, lambda: todo, reading, folder):
        waiting.append(answers)
        if sum(len(part.rows) for part in waiting) >= SEGMENT_ROWS:
            encoded += flush(waiting)
    encoded += flush(waiting) if waiting else 0
    if not len(index):
        raise InputError("No row has a photo that can be read.")
    index.speed_up()
    cached = len(present) - len(todo)
    return index, {"encoded": encoded, "cached": cached, "unreadable": len(rows) - encoded - cached}
