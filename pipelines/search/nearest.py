"""Nearest neighbours by cosine: exact while that is quick, through FAISS beyond."""

from collections.abc import Sequence
from typing import Any

import numpy as np

EXACT_UP_TO = 1 << 24  # numbers to scan for a query, about 5 ms
WANTED_RECALL = 0.985
SHORTLIST = 4  # times as many as were asked for are ranked again by their exact vectors


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest scores, highest first, and earliest first among equals."""
    if len(scores) > count:
        # Any sample's `count`-th best is a floor for the whole, and few scores clear it.
        sample = scores[:: max(1, len(scores) // (1000 * count))]
        places = np.flatnonzero(scores >= np.partition(sample, -count)[-count])
    else:
        places = np.arange(len(scores))
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def approximate(parts: Sequence[np.ndarray], earlier: Any = None) -> Any:
    """An inverted file of 8-bit vectors over all `parts`. An `earlier` one that covers the first
    of them is extended, until they have outgrown its lists."""
    import faiss

    total, width = sum(map(len, parts)), parts[0].shape[1]
    lists = int(total**0.5)
    sample = np.concatenate([part[:: max(1, total // (48 * lists))] for part in parts]).astype(
        np.float32
    )
    index = earlier
    if index is None or lists > 2 * index.nlist:
        index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.train(sample)
    start = 0
    for part in parts:
        if start >= index.ntotal:
            index.add(part.astype(np.float32))
        start += len(part)
    _tune(index, parts, sample[:: max(1, len(sample) // 200)])
    return index


def _tune(index: Any, parts: Sequence[np.ndarray], queries: np.ndarray) -> None:
    """Probe the fewest lists that find the true top ten, besides the query itself, often enough."""
    tops = [
        np.partition(queries @ part.astype(np.float32).T, -min(11, len(part)))[:, -11:].copy()
        for part in parts
    ]
    tenth = np.sort(np.concatenate(tops, 1))[:, -11:-10]
    vectors = Vectors(parts)
    index.nprobe = 4
    while index.nprobe < index.nlist:
        found = index.search(queries, 11 * SHORTLIST)[1]
        exact = np.stack(
            [
                np.where(rows < 0, -1, vectors[np.maximum(rows, 0)] @ q)
                for rows, q in zip(found, queries, strict=True)
            ]
        )
        if (np.minimum((exact >= tenth - 1e-6).sum(1), 11).mean() - 1) / 10 >= WANTED_RECALL:
            return
        index.nprobe = int(index.nprobe * 1.5)


class Vectors:
    """Several memory-mapped arrays, read as one."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])

    def locate(self, row: int) -> tuple[int, int]:
        part = int(np.searchsorted(self.starts, row, side="right")) - 1
        return part, int(row - self.starts[part])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.parts[part][at] for part, at in map(self.locate, rows)], np.float32)
