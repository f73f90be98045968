"""An index of photos: a folder of segments that never change, which a manifest lists.

A segment holds ids and addresses, unit embeddings, and every tag's log-probability stored tag by
tag, so that a search by tag is exact and reads only that tag's numbers. A photo's *place* is its
row among all the segments' rows.
"""

import uuid
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np
import pyarrow as pa

from vistaray.models.errors import InputError, VistarayError, suggest
from vistaray.models.vectors import unit
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import cells, names
from vistaray.pipelines.search import layout, nearest
from vistaray.pipelines.search.layout import Manifest, Segment

if TYPE_CHECKING:
    import faiss

    from vistaray.pipelines.recipes.bundle import Bundle

LEAST_PROBABILITY = 1e-30  # so that a logarithm is finite


class Hit(TypedDict):
    id: str
    score: float
    photo: str


def weights_digest(bundle: "Bundle") -> str:
    arrays = (bundle.weights[name] for name in sorted(bundle.weights))
    return storage.digest(*(np.ascontiguousarray(array).tobytes() for array in arrays))


class Index:
    def __init__(self, folder: str, empty: Manifest | None = None) -> None:
        """Opens the folder. If it holds no index, starts from the manifest `empty`."""
        self.folder = folder
        self.published = layout.read_manifest(folder)
        manifest = self.published or empty
        if manifest is None:
            raise InputError(f"{folder} is not an index. Make one with `vistaray index`.")
        self.manifest = manifest
        self._downloads = ExitStack()
        self._local_paths: dict[str, str] = {}

    @classmethod
    def new(cls, folder: str, model: dict[str, str], tags: Sequence[str]) -> "Index":
        empty = Manifest(
            format=layout.FORMAT,
            model=model,
            tags=list(tags),
            segments=[],
            replaced=[],
            faiss=None,
            row_numbers=False,
        )
        return cls(folder, empty)

    def __len__(self) -> int:
        places = sum(segment["rows"] for segment in self.manifest["segments"])
        return places - len(self.manifest["replaced"])

    # Reading its files

    def _local(self, name: str) -> str:
        if name not in self._local_paths:
            copy = storage.local(f"{self.folder}/{name}")
            self._local_paths[name] = self._downloads.enter_context(copy)
        return self._local_paths[name]

    def _table(self, segment: Segment) -> pa.Table:
        name = f"{segment['name']}.arrow"
        with layout.reading(self.folder, name):
            table = pa.ipc.open_file(pa.memory_map(self._local(name))).read_all()
            table.validate(full=True)
            if len(table) != segment["rows"]:
                raise ValueError(f"it has {len(table):,} rows, not {segment['rows']:,}")
        return table

    def _matrix(self, name: str, rows: int, columns: int | None = None) -> np.ndarray:
        with layout.reading(self.folder, name):
            matrix = np.load(self._local(name), "r")
            if matrix.ndim != 2 or matrix.shape != (rows, columns or matrix.shape[1]):
                raise ValueError(f"it has the shape {matrix.shape}")
        return matrix

    @cached_property
    def photos(self) -> pa.Table:
        """id, photo, stamp and content, with a row for each place."""
        return pa.concat_tables(map(self._table, self.manifest["segments"]))

    @cached_property
    def vectors(self) -> nearest.Vectors:
        parts = [
            self._matrix(f"{segment['name']}.embeddings.npy", segment["rows"])
            for segment in self.manifest["segments"]
        ]
        return nearest.Vectors(parts)

    @cached_property
    def _tag_scores(self) -> list[np.ndarray]:
        return [
            self._matrix(f"{segment['name']}.tags.npy", len(self.manifest["tags"]), segment["rows"])
            for segment in self.manifest["segments"]
        ]

    @cached_property
    def _faiss(self) -> "faiss.IndexIVF | None":
        name = self.manifest["faiss"]
        if not name:
            return None
        import faiss

        ends_of_segments = self.vectors.starts
        with layout.reading(self.folder, name):
            found = cast("faiss.IndexIVF", faiss.read_index(self._local(name)))
            if found.ntotal not in ends_of_segments:
                raise ValueError(f"it holds {found.ntotal:,} photos")
        return found

    @cached_property
    def _uncovered(self) -> tuple[int, np.ndarray]:
        """Where the vectors that FAISS does not hold begin, and those vectors."""
        start = self._faiss.ntotal if self._faiss else 0
        parts = self.vectors.parts
        rest = parts[int(np.searchsorted(self.vectors.starts, start)) :]
        return start, np.concatenate([parts[0][:0], *rest], dtype=np.float32)

    def model(self) -> "Bundle":
        from vistaray.pipelines.inference.saved import read_bundle

        with layout.reading(self.folder, layout.MODEL):
            bundle = read_bundle(self._local(layout.MODEL))
            if weights_digest(bundle) != self.manifest["model"]["weights"]:
                raise ValueError("it is not the model that made the embeddings")
        return bundle

    def check_segments(self) -> None:
        """Open every segment's files, so that damage to any of them shows now."""
        if self.manifest["segments"]:
            _ = self.photos, self.vectors, self._tag_scores

    def check_whole(self) -> None:
        self.check_segments()
        _ = self._faiss, self.model()

    # Searching

    def tag_numbers(self, tags: Sequence[str]) -> list[int]:
        known = names.numbers_by_tag(self.manifest["tags"])
        numbers = []
        for tag in tags:
            name = cells.label(tag).lower()
            number = known.get(name, known.get(name.lstrip("#")))
            if number is None:
                nearby = suggest(name, self.manifest["tags"])
                raise InputError(f"The model does not know the tag {name!r}. {nearby}")
            numbers.append(number)
        return list(dict.fromkeys(numbers))

    def by_tags(self, numbers: Sequence[int], top: int) -> list[Hit]:
        """Ranked by the geometric mean of the tags' probabilities, so a photo must show them
        all."""
        if not len(self):
            return []
        sums = np.concatenate([part[numbers].sum(0, dtype=np.float32) for part in self._tag_scores])
        places = nearest.best(sums, top + len(self.manifest["replaced"]))
        return self._hits(places, np.exp(sums[places] / len(numbers)), top)

    def by_embedding(self, embedding: np.ndarray, top: int) -> list[Hit]:
        if not len(self):
            return []
        query = unit(embedding).astype(np.float32)
        count = top + len(self.manifest["replaced"])
        start, rest = self._uncovered
        places = start + nearest.best(rest @ query, count)
        if self._faiss:
            _, (found,) = self._faiss.search(query[None], min(count * nearest.SHORTLIST, start))
            places = np.concatenate([np.sort(found[found >= 0]), places])
        scores = self.vectors[places] @ query
        order = nearest.best(scores, count)
        return self._hits(places[order], np.minimum(scores[order], 1), top)

    def _hits(self, places: np.ndarray, scores: np.ndarray, top: int) -> list[Hit]:
        current = ~np.isin(places, self.manifest["replaced"])
        ids = self.photos["id"]
        addresses = self.photos["photo"]
        best = zip(places[current][:top].tolist(), scores[current][:top].tolist(), strict=True)
        return [
            Hit(id=ids[place].as_py(), score=score, photo=addresses[place].as_py())
            for place, score in best
        ]

    # Changing it. The caller holds the folder's claim.

    def _write_segment(self, photos: pa.Table, units: np.ndarray, logs: np.ndarray) -> Segment:
        name = f"segments/{uuid.uuid4().hex}"
        with (
            storage.publishing(f"{self.folder}/{name}.arrow") as draft,
            pa.ipc.new_file(draft, photos.schema) as file,
        ):
            file.write_table(photos)
        for kind, array in {"embeddings": units, "tags": logs}.items():
            with (
                storage.publishing(f"{self.folder}/{name}.{kind}.npy") as draft,
                open(draft, "wb") as file,
            ):
                np.save(file, np.ascontiguousarray(array, np.float16))
        return Segment(name=name, rows=len(photos))

    def append(
        self, photos: pa.Table, embeddings: np.ndarray, tags: np.ndarray, replaces: Sequence[int]
    ) -> None:
        """Add a segment from [n, width] embeddings and [n, L] probabilities. The places that it
        `replaces` are no longer found, and `rewrite` erases them."""
        if not self.published:  # so that segments without a manifest always mean damage
            self._publish()
        logs = np.log(np.maximum(tags, LEAST_PROBABILITY))
        segment = self._write_segment(photos, unit(embeddings), logs.T)
        self._publish(
            segments=[*self.manifest["segments"], segment],
            replaced=[*self.manifest["replaced"], *replaces],
        )

    def rewrite(self, photos: pa.Table, dropped: Collection[int]) -> None:
        """Put `photos` in place of the table of that name, and erase the places that are `dropped`
        or replaced. Only the segments that change are written again."""
        kept = np.ones(len(photos), bool)
        kept[[*dropped, *self.manifest["replaced"]]] = False
        segments = []
        for number, segment in enumerate(self.manifest["segments"]):
            start, end = self.vectors.starts[number : number + 2]
            mask = kept[start:end]
            table = photos[start:end]
            if mask.all() and table.equals(self.photos[start:end]):
                segments.append(segment)
            elif mask.any():
                units = self.vectors.parts[number][mask]
                logs = self._tag_scores[number][:, mask]
                segments.append(self._write_segment(table.filter(mask), units, logs))
        if segments != self.manifest["segments"]:
            # FAISS holds the erased vectors too, and was trained on them, so it starts over.
            faiss_file = self.manifest["faiss"] if kept.all() else None
            self._publish(segments=segments, replaced=[], faiss=faiss_file)
            layout.erase_unlisted(self.folder, self.manifest)

    def speed_up(self) -> None:
        """Bring FAISS up to date, if there is more outside it than an exact scan does quickly."""
        parts = self.vectors.parts
        outside = self.vectors.starts[-1] - (self._faiss.ntotal if self._faiss else 0)
        if not parts or outside * parts[0].shape[1] <= nearest.EXACT_UP_TO:
            return
        import faiss

        name = f"{uuid.uuid4().hex}.faiss"
        with storage.publishing(f"{self.folder}/{name}") as draft:
            faiss.write_index(nearest.approximate(parts, self._faiss), draft)
        self._publish(faiss=name)
        layout.erase_unlisted(self.folder, self.manifest)

    def _publish(self, **changes: Any) -> None:
        if layout.read_manifest(self.folder) != self.published:
            raise VistarayError(
                f"Another job changed {self.folder} meanwhile. Run the command again."
            )
        manifest: Any = {**self.manifest, **changes, "format": layout.FORMAT}
        storage.write_json(f"{self.folder}/{layout.MANIFEST}", manifest)
        self.published = self.manifest = manifest
        for cached in ("photos", "vectors", "_tag_scores", "_faiss", "_uncovered"):
            self.__dict__.pop(cached, None)
