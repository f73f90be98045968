"""Search over a million photos with 1,000 tags. The embeddings are synthetic: each blends two real
MIRFLICKR embeddings, with noise. The queries are other real ones."""

import tempfile

import numpy as np
import pyarrow as pa

import vistaray
from benchmarks.harness import Setting, median_ms, side
from vistaray.models.vectors import unit
from vistaray.pipelines.search.building import SEGMENT_ROWS
from vistaray.pipelines.search.index import Index

ROWS = 1_000_000
QUERIES = 100
TAGS = [f"tag{number}" for number in range(1000)]


def _build(setting: Setting, folder: str) -> tuple[np.ndarray, np.ndarray]:
    """The queries, and each one's true top ten."""
    model = vistaray.load(setting.model("mirflickr"), storage=setting.store)
    rng = np.random.default_rng(0)
    real = np.array([*model.predict(setting.rows("mirflickr")[:600])["embedding"]], np.float32)
    queries, real = np.split(real, [QUERIES])
    index = Index.new(folder, {}, TAGS)
    tags = rng.random((SEGMENT_ROWS, len(TAGS)), np.float32) ** 8
    for start in range(0, ROWS, SEGMENT_ROWS):
        count = min(SEGMENT_ROWS, ROWS - start)
        one, other = real[rng.integers(len(real), size=(2, count))]
        blend = (
            one
            + rng.random((count, 1), np.float32) * other
            + 0.03 * rng.standard_normal(one.shape, np.float32)
        )
        names = [str(number) for number in range(start, start + count)]
        index.append(
            pa.table({"id": names, "photo": names}), blend, tags[:count] * rng.uniform(0.9, 1), []
        )
    index.speed_up()
    exact = np.concatenate(
        [unit(queries) @ part.astype(np.float32).T for part in index.vectors.parts], 1
    )
    return queries, np.argpartition(exact, -10)[:, -10:]


def _query(folder: str, queries: np.ndarray, truth: np.ndarray) -> str:
    index = Index(folder)
    by_photo = median_ms(lambda query: index.by_embedding(query, 10), [*queries] * 5)
    found = [{int(hit["id"]) for hit in index.by_embedding(query, 10)} for query in queries]
    recall = np.mean([len(mine & set(true)) / 10 for mine, true in zip(found, truth, strict=True)])
    one, two = (
        median_ms(
            lambda tags: vistaray.search(folder, tag=tags), [TAGS[at : at + n] for at in range(100)]
        )
        for n in (1, 2)
    )
    return (
        f"by embedding {by_photo:.1f} ms at recall@10 {recall:.3f}; "
        f"exact by one tag {one:.1f} ms, by two {two:.1f} ms"
    )


def run(setting: Setting) -> None:
    setting.model("mirflickr")
    with tempfile.TemporaryDirectory() as folder:
        built = side(_build, setting, folder)
        asked = side(_query, folder, *built.value)
    print(
        f"Search over {ROWS:,}: {asked.value}; peak {asked.peak_gb:.2f} GB (targets 20 ms, "
        "0.95, 2 GB)"
    )
