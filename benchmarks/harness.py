"""Running each side of a benchmark in a fresh process, and printing what it measured."""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

VISTARAY = [sys.executable, "-m", "vistaray"]
SECONDS_BETWEEN_SAMPLES = 4  # of memory; a sample takes CPU time from a side that uses every core


@dataclass(frozen=True)
class Setting:
    data: Path  # the real sets
    store: Path  # kept between runs, so that features and models are made once

    def table(self, name: str) -> Path:
        file = "reviews.jsonl" if name in ("mvsa", "yelp-vistanet") else "photos.jsonl"
        return self.data / name / file

    def rows(self, name: str) -> list[dict[str, Any]]:
        """With whole paths for their photos."""
        folder = self.data / name
        rows = [json.loads(line) for line in self.table(name).read_text().splitlines()]
        for row in rows:
            if "photos" in row:
                row["photos"] = [str(folder / path) for path in row["photos"]]
            if "photo" in row:
                row["photo"] = str(folder / row["photo"])
        return rows

    def options(self, name: str) -> dict[str, Any]:
        links = {"links": self.data / name / "links.csv"} if name == "mirflickr" else {}
        return {"storage": self.store} | links

    def model(self, name: str, preset: str = "default", seed: int = 0) -> str:
        """A model trained on one of the sets, which is trained now if the store lacks it."""
        import vistaray
        from vistaray.pipelines.registry.models import find_version
        from vistaray.pipelines.registry.tracking import Tracker

        uri = f"models:/{name}-{preset}-{seed}/latest"
        try:
            find_version(uri, Tracker(str(self.store)))
        except vistaray.InputError:
            kind: Any = "dman" if name == "mirflickr" else "vistanet"
            vistaray.train(
                kind,
                self.table(name),
                preset=preset,
                set={"seed": seed},
                name=uri.split("/")[1],
                **self.options(name),
            )
        return uri


@dataclass
class Side:
    value: Any
    peak_gb: float  # of all its processes, with shared pages counted once
    private_gb: float  # of its largest process, less mapped files


def _run_side(work: Callable[..., Any], args: tuple[Any, ...], as_caller: bool) -> Any:
    from vistaray.pipelines.runtime.process import as_guest, own_process

    if not as_caller:
        own_process()
    with as_guest():  # keeps the libraries quiet
        return work(*args)


def side(work: Callable[..., Any], *args: Any, as_caller: bool = False) -> Side:
    """Run `work` in a fresh process. That is tuned as the command's is, or with `as_caller` left
    as that of a program which calls the Python API."""
    peak = 0
    private = 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(_run_side, work, args, as_caller)
        while not future.done():
            wait([future], timeout=SECONDS_BETWEEN_SAMPLES)
            total = 0
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    memory = child.memory_full_info()
                    total += memory.pss
                    private = max(private, memory.rss - memory.shared)
            peak = max(peak, total)
        return Side(future.result(), peak / 1e9, private / 1e9)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    value = work()
    return time.perf_counter() - started, value


def median_ms(work: Callable[[Any], Any], inputs: list[Any]) -> float:
    work(inputs[0])  # the first call pays for set-up
    seconds = sorted(timed(partial(work, given))[0] for given in inputs)
    return 1000 * seconds[len(seconds) // 2]


def agree(condition: Any, what: str) -> None:
    if not condition:
        raise SystemExit(f"The two sides disagree, so their times mean nothing: {what}")


def ratio(title: str, ours: Side, plain: Side, target: float) -> None:
    """Each side's value starts with its seconds."""
    mine = ours.value[0]
    theirs = plain.value[0]
    print(
        f"{title}: {mine:.2f} s against {theirs:.2f} s, {theirs / mine:.2f}x (target {target}x); "
        f"peak {ours.peak_gb:.1f} GB against {plain.peak_gb:.1f} GB",
        flush=True,
    )
