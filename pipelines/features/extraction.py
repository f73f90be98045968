"""Encoding into the store whatever it does not hold yet."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import torch

from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.photo import PhotoEncoder
from vistaray.models.encoders.specs import SENTENCES, Encoder, PhotoSpec
from vistaray.models.encoders.text import TextEncoder
from vistaray.pipelines import storage
from vistaray.pipelines.features import gpu_decoding
from vistaray.pipelines.features.manifest import remember, remembered_keys, survey
from vistaray.pipelines.features.pool import Step, ask_for_nodes, run_here, run_on_ray
from vistaray.pipelines.features.staging import Selection
from vistaray.pipelines.features.store import Column, are_among, as_keys
from vistaray.pipelines.inputs import photos
from vistaray.pipelines.inputs.failures import Failures
from vistaray.pipelines.inputs.photos import Decoder, UnreadableError
from vistaray.pipelines.inputs.tables import Reading
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Bar

# Up to this much work is done in the driver, in less time than an actor pool takes to start.
FEW_PHOTOS = 200
FEW_SENTENCES = 2000
# A chunk becomes a shard, and is the most that an interrupted actor loses.
PHOTO_CHUNK = 64
GPU_PHOTO_CHUNK = 256
SENTENCE_CHUNK = 512
# Each costs Ray Data and the store some milliseconds, so a large job takes larger ones.
LARGEST_PHOTO_CHUNK = 512
ENOUGH_CHUNKS = 200
Input = TypeVar("Input")


@dataclass
class Encoded:
    keys: dict[str, str]  # for each readable address, the key of its content
    counts: dict[str, int]


class _Keeper(Generic[Input]):
    """Encodes, and writes the result to the store. One thread encodes at a time, and meanwhile
    another can write."""

    def __init__(self, encoder: Encoder[Input], store: str) -> None:
        self.encoder = encoder
        self.store = store
        self.encoding = threading.Lock()

    def __call__(self, keys: np.ndarray, inputs: Sequence[Input]) -> None:
        with self.encoding:
            features = self.encoder(inputs)
        for output, values in features.items():
            Column.of(self.store, self.encoder.spec, output).add(keys, values)


def _read(
    decode: Decoder, held: np.ndarray, allow_private: bool, leave_jpegs: bool, chunk: pa.Table
) -> pa.Table:
    """Adds each photo's key, and its input unless the store holds that content already."""

    def load(address: str) -> dict[str, Any]:
        data = photos.fetch(address, allow_private)
        key = storage.digest(data)
        if are_among(held, as_keys([key])).all():
            return {"key": key}
        if leave_jpegs and gpu_decoding.is_plain_jpeg(data):
            return {"key": key, "jpeg": data}
        array = decode(data)
        return {"key": key, "pixels" if array.dtype == np.uint8 else "feature": array.tobytes()}

    loaded = photos.each(load, chunk["address"].to_pylist(), torch.get_num_threads())
    rows = [{"error": str(row)} if isinstance(row, UnreadableError) else row for row in loaded]
    for name in ("key", "error", "pixels", "feature", "jpeg"):
        kind = "string" if name in ("key", "error") else "binary"
        chunk = chunk.append_column(name, pa.array([row.get(name) for row in rows], kind))
    return chunk


def _photo_step(backbone: Frozen, outputs: Sequence[str], store: str, device: torch.device) -> Step:
    keep = _Keeper(PhotoEncoder(backbone, outputs, device), store)
    decoder = Decoder.of(backbone.spec, outputs)

    def as_input(row: dict[str, Any]) -> np.ndarray:
        if row["pixels"]:
            return np.frombuffer(row["pixels"], np.uint8).reshape(decoder.size, decoder.size, 3)
        return np.frombuffer(row["feature"], np.float16).reshape(decoder.feature_shape or ())

    def step(chunk: pa.Table) -> pa.Table:
        rows = chunk.to_pylist()
        new = {row["key"]: as_input(row) for row in rows if row["pixels"] or row["feature"]}
        if left := [row for row in rows if row["jpeg"]]:
            decoded = gpu_decoding.decode_on(device, [row["jpeg"] for row in left], decoder)
            for row, pixels in zip(left, decoded, strict=True):
                if isinstance(pixels, UnreadableError):
                    row |= {"key": None, "error": str(pixels)}
                else:
                    new[row["key"]] = pixels
        if new:
            keep(as_keys(new), list(new.values()))
        remember(store, {row["stamp"]: row["key"] for row in rows if row["stamp"] and row["key"]})
        return pa.Table.from_pylist(rows, chunk.select(["address", "key", "error"]).schema)

    return step


def _chunks(size: int, **columns: Sequence[str]) -> list[pa.Table]:
    starts = range(0, len(next(iter(columns.values()))), size)
    return [
        pa.table({name: cells[at : at + size] for name, cells in columns.items()}) for at in starts
    ]


@dataclass(frozen=True)
class _PhotoJob:
    backbone: Frozen[PhotoSpec]
    outputs: Sequence[str]
    store: str
    held: np.ndarray  # the keys that the store has already
    allow_private: bool


def _chunk_size(photos: int, on_gpu: bool) -> int:
    size = GPU_PHOTO_CHUNK if on_gpu else PHOTO_CHUNK
    while size < LARGEST_PHOTO_CHUNK and photos > 2 * size * ENOUGH_CHUNKS:
        size *= 2
    return size


def _encode(job: _PhotoJob, stamps: dict[str, str], cluster: Cluster) -> Iterator[pa.Table]:
    """Each photo's address with its key, or else its error, a chunk at a time."""
    addresses = list(stamps)
    few = len(addresses) <= FEW_PHOTOS
    size = _chunk_size(len(addresses), on_gpu=not few and cluster.start().gpus > 0)
    chunks = _chunks(size, address=addresses, stamp=list(stamps.values()))
    if not few:
        cluster.require_visible(addresses[0], f"The photo {addresses[0]}")
        ask_for_nodes(cluster, len(chunks), fed=True)  # before the trial waits for a GPU alone
    leave_jpegs = gpu_decoding.gpus_win(cluster, addresses, job.backbone, job.allow_private)
    decoder = Decoder.of(job.backbone.spec, job.outputs)
    feed = partial(_read, decoder, job.held, job.allow_private, leave_jpegs)
    factory = partial(_photo_step, job.backbone, job.outputs, job.store)
    if few:
        return run_here(cluster, chunks, factory, feed)
    return run_on_ray(cluster, chunks, factory, feed, overlapped=True)


def encode_photos(
    addresses: Iterable[str],
    backbone: Frozen,
    outputs: Sequence[str],
    store: str,
    cluster: Cluster,
    reading: Reading,
) -> Encoded:
    distinct = list(dict.fromkeys(addresses))
    failures = Failures(len(distinct), reading.max_unreadable, store)
    stamps = survey(distinct, reading, failures)
    columns = [Column.of(store, backbone.spec, output) for output in outputs]
    held = columns[0].keys()
    for column in columns[1:]:
        held = np.intersect1d(held, column.keys())
    for column in (*columns, Column.manifest(store)):
        column.mark_used()

    known = remembered_keys(store, stamps)
    stored = are_among(held, as_keys(known.values()))
    keys = {address: key for (address, key), ok in zip(known.items(), stored, strict=True) if ok}
    todo = {address: stamp for address, stamp in stamps.items() if address not in keys}
    if todo:
        job = _PhotoJob(backbone, outputs, store, held, reading.allow_private_urls)
        # What an actor says about an outage would not be shown.
        with (
            storage.announcing_outages(next(iter(todo))),
            Bar("Encoding photos", len(todo), "photos") as bar,
        ):
            for done in _encode(job, todo, cluster):
                rows = done.to_pylist()
                failures.add([(row["address"], row["error"]) for row in rows if row["error"]])
                keys |= {row["address"]: row["key"] for row in rows if not row["error"]}
                bar.advance(len(rows))
    failures.report()
    cached = int(are_among(held, as_keys(keys.values())).sum())
    counts = {"encoded": len(keys) - cached, "cached": cached, "unreadable": failures.count}
    return Encoded(keys, counts)


def _sentence_step(encoders: Sequence[Frozen], store: str, device: torch.device) -> Step:
    keepers = [_Keeper(TextEncoder(frozen, device), store) for frozen in encoders]

    def step(chunk: pa.Table) -> pa.Table:
        keys = as_keys(chunk["key"].to_pylist())
        sentences = chunk["sentence"].to_pylist()
        for keep in keepers:
            keep(keys, sentences)
        return chunk.select(["key"])

    return step


def encode_sentences(
    sentences: Sequence[str], encoders: Sequence[Frozen], store: str, cluster: Cluster
) -> list[Selection]:
    """For each encoder, the stored features of these distinct sentences."""
    keys = as_keys(map(storage.digest, sentences))
    columns = [Column.of(store, frozen.spec, SENTENCES) for frozen in encoders]
    # [encoders, sentences]
    lacking = np.array([~are_among(column.keys(), keys) for column in columns], bool)
    for column in columns:
        column.mark_used()
    if todo := np.flatnonzero(lacking.any(0)).tolist():
        todo.sort(key=lambda place: -len(sentences[place]))  # a chunk then needs little padding
        needed = [encoders[n] for n in np.flatnonzero(lacking.any(1)).tolist()]
        texts = [sentences[place] for place in todo]
        chunks = _chunks(SENTENCE_CHUNK, sentence=texts, key=[keys[p].decode() for p in todo])
        run = run_here if len(todo) <= FEW_SENTENCES else partial(run_on_ray, overlapped=True)
        with Bar("Encoding text", len(todo), "sentences") as bar:
            for done in run(cluster, chunks, partial(_sentence_step, needed, store)):
                bar.advance(len(done))
    return [
        Selection(column, keys, (frozen.spec.width,))
        for column, frozen in zip(columns, encoders, strict=True)
    ]
