"""Notes and progress, on stderr. A terminal gets live bars; a log file gets a line now and then."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import NamedTuple, NotRequired, TypedDict

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from vistaray.pipelines.runtime.redaction import redacted

LOG_EVERY_SECONDS = 15


def stderr() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(message: str) -> None:
    stderr().print(redacted(message))


class _Report(NamedTuple):
    time: float
    done: int


class Bar:
    """Progress through `total` units of work, with the rate and the time left."""

    def __init__(self, title: str, total: int, unit: str, quiet_up_to: int = 0) -> None:
        """Nothing is shown for a `total` so small that it is over at once."""
        self.title = title
        self.total = total
        self.unit = unit
        self.quiet_up_to = quiet_up_to
        self.done = 0
        self.detail = ""
        self.first: _Report | None = None
        self.advanced_at = time.monotonic()
        self.logged_at = time.monotonic()
        columns = TextColumn(title), BarColumn(20), TextColumn("{task.description}", markup=False)
        shown = total > quiet_up_to and stderr().is_terminal
        self.live = Progress(*columns, console=stderr(), redirect_stdout=False) if shown else None
        self.task = self.live.add_task("starting", total=total) if self.live else None

    def __enter__(self) -> "Bar":
        if self.live:
            self.live.start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self.live:
            self.live.stop()
        elif self.done and kind is None and self.total > self.quiet_up_to:
            note(f"{self.title}: {self._status()}")

    def _status(self) -> str:
        parts = [f"{self.done:,}/{self.total:,} {self.unit}"]
        # The rate is measured from the first report, so that start-up does not count against it.
        if self.first and self.done > self.first.done:
            rate = (self.done - self.first.done) / (self.advanced_at - self.first.time)
            left = timedelta(seconds=round((self.total - self.done) / rate))
            parts += [f"{rate:,.1f}/s" if rate >= 1 else f"{60 * rate:.1f}/min", f"{left} left"]
        return ", ".join([*parts, self.detail] if self.detail else parts)

    def update(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        if done != self.done:
            self.advanced_at = now
        self.done = done
        self.detail = detail
        self.first = self.first or _Report(now, done)
        if self.live and self.task is not None:
            self.live.update(
                self.task, completed=done, total=self.total, description=self._status()
            )
        elif now - self.logged_at > LOG_EVERY_SECONDS and done < self.total:
            self.logged_at = now
            note(f"{self.title}: {self._status()}")

    def advance(self, units: int) -> None:
        self.update(self.done + units)


class RanOn(TypedDict):
    workers: int  # the most that worked at once
    device: str  # "cpu", or a card's name
    nodes: NotRequired[int]  # only for a stage in which an encoder or a model ran


Resources = dict[str, RanOn]  # by stage


class Stopwatch:
    """Each stage of a job: the seconds spent in it, and what it ran on."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.stages: dict[str, float] = {}
        self.current = ""
        self.resources: Resources = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        outer = self.current
        self.current = name
        self.resources.setdefault(name, {"workers": 1, "device": "cpu"})  # the driver
        yield
        self.current = outer
        self.stages[name] = round(self.stages.get(name, 0) + time.monotonic() - started, 2)

    def ran_on(self, stage: str, workers: int, device: str, nodes: int = 1) -> None:
        """Of several calls for one stage, the most is kept, and a card before a CPU."""
        before = self.resources.get(stage, RanOn(workers=0, device=device))
        self.resources[stage] = {
            "workers": max(workers, before["workers"]),
            "device": device if device != "cpu" else before["device"],
            "nodes": max(nodes, before.get("nodes", 0)),
        }

    def seconds(self) -> dict[str, float]:
        return self.stages | {"total": round(time.monotonic() - self.started, 2)}
