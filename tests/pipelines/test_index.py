import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from vistaray.models.vectors import unit
from vistaray.pipelines.search import nearest
from vistaray.pipelines.search.index import Index


@given(st.integers(0, 999), st.integers(1, 30_000), st.integers(1, 12))
def test_best_is_a_stable_sort(seed, size, count):
    scores = np.random.default_rng(seed).integers(5000, size=size)
    assert (nearest.best(scores, count) == np.argsort(-scores, kind="stable")[:count]).all()


def test_faiss_agrees_with_exact_search_as_the_index_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(nearest, "EXACT_UP_TO", 16 * 1000)
    rng = np.random.default_rng(0)
    vectors = unit(
        rng.normal(size=(40, 16))[rng.integers(40, size=8500)] + 0.5 * rng.normal(size=(8500, 16))
    )
    index = Index.new(str(tmp_path), {}, ["tag"])
    for start, end in ((0, 5000), (5000, 8000), (8000, 8500)):
        names = [str(n) for n in range(start, end)]
        index.append(
            pa.table({"id": names, "photo": names}),
            vectors[start:end],
            np.ones((end - start, 1)),
            [],
        )
        index.speed_up()
    index = Index(str(tmp_path))
    assert index._faiss.ntotal == 8000 and index._faiss.nprobe < index._faiss.nlist
    shared = 0
    for query in vectors[7::85]:
        found = {int(hit["id"]) for hit in index.by_embedding(query, 10)}
        shared += len(found & set(np.argsort(-vectors @ query)[:10]))
    assert shared >= 0.95 * 1000 and len(list(tmp_path.glob("*.faiss"))) == 1
