"""The feature store: append-only columns of arrays, looked up by 32-character keys.

A shard is an uncompressed Arrow file with a `.keys` file beside it. The keys are written last and
are all that a look-up reads, so a shard exists only once it is whole. Names are unique and files
never change, so any number of jobs can share a store without locks.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from vistaray.models.encoders.specs import PhotoSpec, Spec
from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage

FORMAT = "v1"
KEY_BYTES = 32
KEY = f"S{KEY_BYTES}"
SHARDS_AT_ONCE = 8  # from S3, where each passes through the local disk


def as_keys(keys: Iterable[str]) -> np.ndarray:
    return np.array(list(keys), KEY)


def find(ordered: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which `keys` are in the sorted array `ordered`, and where."""
    if not len(ordered):
        return np.zeros(len(keys), bool), np.zeros(len(keys), np.int64)
    places = np.minimum(np.searchsorted(ordered, keys), len(ordered) - 1)
    return ordered[places] == keys, places


def are_among(ordered: np.ndarray, keys: np.ndarray) -> np.ndarray:
    found, _ = find(ordered, keys)
    return found


@dataclass(frozen=True)
class Column:
    folder: str

    @classmethod
    def of(cls, store: str, spec: Spec, output: str) -> "Column":
        """One output of one encoder, whose key covers its weights and preprocessing."""
        name = spec.name.split("/")[-1]
        if isinstance(spec, PhotoSpec) and spec.architecture:
            name = spec.architecture
        name = re.sub(r"[^\w.-]+", "-", name)
        return cls(f"{store}/features/{FORMAT}/{name}-{spec.key}-{output}")

    @classmethod
    def manifest(cls, store: str) -> "Column":
        """From a photo's address and version to the key of its content."""
        return cls(f"{store}/features/{FORMAT}/manifest")

    def mark_used(self) -> None:
        storage.write_bytes(f"{self.folder}/used", b"")

    def add(self, keys: np.ndarray, values: np.ndarray) -> None:
        if not len(keys):
            return
        if not np.isfinite(values).all():  # it would spoil every later job that reads it
            raise VistarayError(f"Features for {self.folder} are not finite, so none were stored.")
        flat = pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values[0].size)
        table = pa.table(
            {"key": keys, "value": flat}, metadata={"shape": json.dumps(values.shape[1:])}
        )
        name = f"{self.folder}/{uuid.uuid4().hex}"
        with (
            storage.publishing(f"{name}.arrow") as draft,
            pa.ipc.new_file(draft, table.schema) as file,
        ):
            file.write_table(table)
        storage.write_bytes(f"{name}.keys", keys.tobytes())

    def _shards(self) -> Iterator[tuple[str, np.ndarray]]:
        paths = {entry.path for entry in storage.listing(self.folder)}
        with_keys = (path.removesuffix(".keys") for path in paths if path.endswith(".keys"))
        names = sorted(name for name in with_keys if f"{name}.arrow" in paths)
        threads = storage.CONNECTIONS if storage.is_s3(self.folder) else 1
        listed = storage.in_threads(storage.read_bytes, [f"{name}.keys" for name in names], threads)
        for name, keys in zip(names, listed, strict=True):
            yield f"{name}.arrow", np.frombuffer(keys, KEY)

    def keys(self) -> np.ndarray:
        return np.unique(np.concatenate([as_keys([]), *(keys for _, keys in self._shards())]))

    def read_into(self, out: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Fill row `i` of `out` for each distinct `keys[i]` that is stored; return which were."""
        order = np.argsort(keys)
        ordered = keys[order]
        filled = np.zeros(len(keys), bool)
        work = []
        for path, held in self._shards():
            wanted, places = find(ordered, held)
            sources = np.flatnonzero(wanted)
            targets = order[places[sources]]
            new = ~filled[targets]  # two jobs may each have stored the same key
            if new.any():
                work.append((path, sources[new], targets[new]))
                filled[targets] = True

        def copy(path: str, sources: np.ndarray, targets: np.ndarray) -> None:
            with storage.local(path) as shard, pa.memory_map(shard) as file:
                try:
                    values = pa.ipc.open_file(file).get_batch(0)["value"].values.to_numpy()
                except pa.ArrowInvalid:
                    raise VistarayError(f"{path} is damaged. Delete it and run again.") from None
                out[targets] = values.reshape(-1, *out.shape[1:])[sources]

        threads = SHARDS_AT_ONCE if storage.is_s3(self.folder) else 1
        storage.in_threads(lambda job: copy(*job), work, threads)
        return filled
