"""An index of photos: a folder of immutable segments, which `index.json` lists.

A segment holds ids and addresses, unit embeddings, and every tag's log-probability stored tag by
tag, so that a search by tag is exact and reads only that tag's numbers.
"""

import os
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from vistaray.models.errors import InputError, VistarayError, suggest
from vistaray.models.vectors import unit
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.search import nearest

FORMAT = 1


class Index:
    def __init__(self, folder: str, manifest: dict[str, Any] | None = None) -> None:
        """Opens the folder, or starts a new index there if given a `manifest`."""
        self.folder, self._copies, self._files = folder, ExitStack(), {}  # type: ignore[var-annotated]
        self.published = storage.read_json(f"{folder}/index.json")
        if not (manifest := self.published or manifest):
            raise InputError(f"{folder} is not an index. Make one with `vistaray index`.")
        if manifest["format"] > FORMAT:
            raise InputError(f"{folder} was made by a later vistaray. Upgrade to open it.")
        self.manifest: dict[str, Any] = manifest

    @classmethod
    def new(cls, folder: str, model: dict[str, str], tags: Sequence[str]) -> "Index":
        empty: dict[str, Any] = {"segments": [], "replaced": [], "faiss": None}
        return cls(folder, {"format": FORMAT, "model": model, "tags": list(tags)} | empty)

    def __len__(self) -> int:
        return sum(segment["rows"] for segment in self.manifest["segments"]) - len(
            self.manifest["replaced"]
        )

    def local(self, name: str) -> str:
        if name not in self._files:
            self._files[name] = self._copies.enter_context(storage.local(f"{self.folder}/{name}"))
        return self._files[name]

    def _paths(self, suffix: str) -> list[str]:
        return [self.local(f"{segment['name']}.{suffix}") for segment in self.manifest["segments"]]

    @cached_property
    def photos(self) -> pa.Table:
        """id, photo, stamp and content, with a row for each place in the segments."""
        return pa.concat_tables(
            pa.ipc.open_file(pa.memory_map(path)).read_all() for path in self._paths("arrow")
        )

    @cached_property
    def vectors(self) -> nearest.Vectors:
        return nearest.Vectors([np.load(path, "r") for path in self._paths("embeddings.npy")])

    @cached_property
    def _tag_scores(self) -> list[np.ndarray]:
        return [np.load(path, "r") for path in self._paths("tags.npy")]

    @cached_property
    def _faiss(self) -> Any:
        if not self.manifest["faiss"]:
            return None
        import faiss

        return faiss.read_index(self.local(self.manifest["faiss"]))

    @cached_property
    def _uncovered(self) -> tuple[int, np.ndarray]:
        """Where the vectors that FAISS does not hold begin, and those vectors."""
        start, vectors = self._faiss.ntotal if self._faiss else 0, self.vectors
        rest = [
            part
            for part, first in zip(vectors.parts, vectors.starts, strict=False)
            if first >= start
        ]
        return start, np.concatenate([vectors.parts[0][:0], *rest], dtype=np.float32)

    def tag_numbers(self, tags: Sequence[str]) -> list[int]:
        known = self.manifest["tags"]
        names = [cells.label(tag).lower() for tag in tags]
        for name in names:
            if name not in known:
                raise InputError(
                    f"The model does not know the tag {name!r}. {suggest(name, known)}"
                )
        return [known.index(name) for name in dict.fromkeys(names)]

    def by_tags(self, numbers: Sequence[int], top: int) -> list[dict[str, Any]]:
        """Ranked by the geometric mean of the tags' probabilities, so a photo must show them
        all."""
        sums = np.concatenate([part[numbers].sum(0, dtype=np.float32) for part in self._tag_scores])
        rows = nearest.best(sums, top + len(self.manifest["replaced"]))
        return self._hits(rows, np.exp(sums[rows] / len(numbers)), top)

    def by_embedding(self, embedding: np.ndarray, top: int) -> list[dict[str, Any]]:
        query, count = (
            unit(embedding).astype(np.float32),
            top + len(self.manifest["replaced"]),
        )
        start, rest = self._uncovered
        rows = start + nearest.best(rest @ query, count)
        if self._faiss:
            found = self._faiss.search(query[None], min(count * nearest.SHORTLIST, start))[1][0]
            rows = np.concatenate([np.sort(found[found >= 0]), rows])
        scores = self.vectors[rows] @ query
        order = nearest.best(scores, count)
        return self._hits(rows[order], np.minimum(scores[order], 1), top)

    def _hits(self, rows: np.ndarray, scores: np.ndarray, top: int) -> list[dict[str, Any]]:
        current = ~np.isin(rows, self.manifest["replaced"])
        ids, addresses = self.photos["id"], self.photos["photo"]
        listed = zip(rows[current][:top].tolist(), scores[current].tolist(), strict=False)
        return [
            {"id": ids[row].as_py(), "score": score, "photo": addresses[row].as_py()}
            for row, score in listed
        ]

    def append(
        self, photos: pa.Table, embeddings: np.ndarray, tags: np.ndarray, replaces: Sequence[int]
    ) -> None:
        """Add a segment from [n, width] embeddings and [n, L] probabilities."""
        name = f"segments/{uuid.uuid4().hex}"
        with (
            storage.publishing(f"{self.folder}/{name}.arrow") as draft,
            pa.ipc.new_file(draft, photos.schema) as file,
        ):
            file.write_table(photos)
        logs = np.log(np.maximum(tags, 1e-30)).astype(np.float16)
        arrays = {
            "embeddings": unit(embeddings).astype(np.float16),
            "tags": np.ascontiguousarray(logs.T),
        }
        for kind, array in arrays.items():
            with (
                storage.publishing(f"{self.folder}/{name}.{kind}.npy") as draft,
                open(draft, "wb") as file,
            ):
                np.save(file, array)
        segments = [*self.manifest["segments"], {"name": name, "rows": len(photos)}]
        self._publish(segments=segments, replaced=[*self.manifest["replaced"], *replaces])

    def speed_up(self) -> None:
        """Bring FAISS up to date, if there is more outside it than an exact scan does quickly."""
        parts, covered = self.vectors.parts, self._faiss.ntotal if self._faiss else 0
        if (self.vectors.starts[-1] - covered) * parts[0].shape[1] > nearest.EXACT_UP_TO:
            import faiss

            name, earlier = f"{uuid.uuid4().hex}.faiss", self.manifest["faiss"]
            with storage.publishing(f"{self.folder}/{name}") as draft:
                faiss.write_index(nearest.approximate(parts, self._faiss), draft)
            self._publish(faiss=name)
            if earlier:
                storage.remove(f"{self.folder}/{earlier}")

    def _publish(self, **changes: Any) -> None:
        path = os.path.join(self.folder, "index.json")
        if storage.read_json(path) != self.published:
            raise VistarayError(
                f"Another job changed {self.folder} meanwhile. Run the command again."
            )
        self.published = self.manifest = self.manifest | changes
        storage.write_json(path, self.manifest)
        for name in ("photos", "vectors", "_tag_scores", "_faiss", "_uncovered"):
            self.__dict__.pop(name, None)
