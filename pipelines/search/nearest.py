"""Nearest neighbours by cosine: exact while that is quick, through FAISS beyond."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

if TYPE_CHECKING:
    import faiss

EXACT_UP_TO = 1 << 24  # numbers to scan for a query, about 5 ms
WANTED_RECALL = 0.985  # of the true top `TUNED_TOP`
TUNED_TOP = 10
TUNING_QUERIES = 200
FEWEST_PROBES = 4
PROBE_GROWTH = 1.5
TRAINING_VECTORS_A_LIST = 48  # FAISS warns below 39
SHORTLIST = 4  # times as many as were asked for are ranked again by their exact vectors
SAMPLED_A_HIT = 1000  # scores that `best` looks at to find its floor
ROUNDING = 1e-6  # between two ways to compute one cosine


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest scores, highest first, and earliest first among equals."""
    if len(scores) > count:
        # Any sample's `count`-th best is a floor for the whole, and few scores clear it.
        sample = scores[:: max(1, len(scores) // (SAMPLED_A_HIT * count))]
        places = np.flatnonzero(scores >= np.partition(sample, -count)[-count])
    else:
        places = np.arange(len(scores))
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def approximate(
    parts: Sequence[np.ndarray], earlier: "faiss.IndexIVF | None" = None
) -> "faiss.IndexIVF":
    """An inverted file of 8-bit vectors over all `parts`. An `earlier` one that covers the first
    of them is extended, until they have outgrown its lists."""
    import faiss

    vectors = Vectors(parts)
    total = vectors.starts[-1]
    lists = int(total**0.5)
    step = max(1, total // (TRAINING_VECTORS_A_LIST * lists))
    sample = np.concatenate([part[::step] for part in parts], dtype=np.float32)
    index = earlier
    if index is None or lists > 2 * index.nlist:
        width = parts[0].shape[1]
        made = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index = cast("faiss.IndexIVF", made)
        index.train(sample)
    for start, part in zip(vectors.starts[:-1], parts, strict=True):
        if start >= index.ntotal:
            index.add(part.astype(np.float32))
    _tune(index, vectors, sample[:: max(1, len(sample) // TUNING_QUERIES)])
    return index


def _lowest_of_top(vectors: "Vectors", queries: np.ndarray, count: int) -> np.ndarray:
    """For each query, the cosine of its `count`-th nearest vector, as [queries, 1]."""
    tops = []
    for part in vectors.parts:
        cosines = queries @ part.astype(np.float32).T
        tops.append(np.partition(cosines, -min(count, len(part)))[:, -count:].copy())
    return np.sort(np.concatenate(tops, 1))[:, -count : -count + 1]


def _tune(index: "faiss.IndexIVF", vectors: "Vectors", queries: np.ndarray) -> None:
    """Probe the fewest lists that find the true nearest vectors often enough."""
    count = TUNED_TOP + 1  # each query is itself one of the vectors, and does not count
    floor = _lowest_of_top(vectors, queries, count) - ROUNDING
    index.nprobe = FEWEST_PROBES
    while index.nprobe < index.nlist:
        _, found = index.search(queries, count * SHORTLIST)
        true_hits = []
        for places, query, lowest in zip(found, queries, floor, strict=True):
            cosines = vectors[places[places >= 0]] @ query
            true_hits.append(min((cosines >= lowest).sum(), count))
        if (np.mean(true_hits) - 1) / TUNED_TOP >= WANTED_RECALL:
            return
        index.nprobe = int(index.nprobe * PROBE_GROWTH)


class Vectors:
    """Several memory-mapped arrays, read as one."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])  # and, last, the end

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        numbers = np.searchsorted(self.starts, places, side="right") - 1
        offsets = places - self.starts[numbers]
        found = np.empty((len(places), self.parts[0].shape[1]), np.float32)
        for row, (number, offset) in enumerate(zip(numbers, offsets, strict=True)):
            found[row] = self.parts[number][offset]
        return found
