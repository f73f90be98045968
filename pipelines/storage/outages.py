"""Waiting out a service that is away or overloaded, and failing the job if it stays so."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import TypeVar

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.runtime.redaction import redacted

PATIENCE_VARIABLE = "VISTARAY_OUTAGE_SECONDS"
PATIENCE_SECONDS = 180.0
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5.0
# A dropped connection that works at the next try is not worth a message.
QUIET_SECONDS = 2.0
T = TypeVar("T")
Item = TypeVar("Item")

_limit: ContextVar[float] = ContextVar("limit", default=float("inf"))
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
_jitter = random.Random()  # of its own, so that waiting changes no seeded result


class OutageError(VistarayError):
    """A service stayed away. Not an OSError, so that nothing takes it for one file's fault."""


class TemporaryError(Exception):
    """One try failed in a way that may pass. `wait` is the pause that the server asked for."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


def patience(default: float = PATIENCE_SECONDS) -> float:
    """For how many seconds to keep trying."""
    given = os.environ.get(PATIENCE_VARIABLE) or default
    try:
        return float(given)
    except ValueError:
        raise InputError(f"{PATIENCE_VARIABLE} must be a number, not {given!r}.") from None


@contextmanager
def impatient(seconds: float) -> Iterator[None]:
    """In this block, wait no longer than this for an outage to end."""
    token = _limit.set(seconds)
    try:
        yield
    finally:
        _limit.reset(token)


def in_threads(work: Callable[[Item], T], items: Iterable[Item], threads: int) -> list[T]:
    """Like `map`. After an error or Ctrl-C, no thread goes on waiting for an outage to end."""
    limit = _limit.get()
    abandoned = threading.Event()

    def begin() -> None:
        _limit.set(limit)
        _abandoned.set(abandoned)

    pool = ThreadPoolExecutor(threads, initializer=begin)
    try:
        return list(pool.map(work, items))
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _sleep(seconds: float) -> None:
    if seconds > 0 and (_abandoned.get() or threading.Event()).wait(seconds):
        raise CancelledError


def retry_after(header: str | None) -> float:
    """The seconds that a Retry-After header asks for. It holds a number or a date."""
    if header and header.strip().isdecimal():
        return float(header)
    try:
        return max(0.0, parsedate_to_datetime(header or "").timestamp() - time.time())
    except ValueError:
        return 0.0


class Service:
    """One server, as all of this process's threads find it. They share one outage's clock, so
    that the calls which clean up after a failed job do not each wait for minutes again."""

    def __init__(self, name: str, forgets_after: float = 30.0) -> None:
        """An outage is over at the first answer, or `forgets_after` seconds after its last try."""
        self.name = name
        self.forgets_after = forgets_after
        self._lock = threading.Lock()
        self._away_since: float | None = None
        self._last_failure = 0.0
        self._next_try = 0.0  # set by Retry-After, which is meant for every thread
        self._announced_at: float | None = None

    def call(self, attempt: Callable[[], T], seconds: float | None = None) -> T:
        """Repeat `attempt` while it raises TemporaryError, for `seconds` or the usual patience.
        Any other error is an answer."""
        seconds = min(patience() if seconds is None else seconds, _limit.get())
        failing_since = float("inf")
        pause = FIRST_PAUSE_SECONDS
        while True:
            _sleep(self._next_try - time.monotonic())
            started = time.monotonic()
            try:
                result = attempt()
            except TemporaryError as error:
                failing_since = min(failing_since, self._failed(started))
                waited = time.monotonic() - failing_since
                if error.wait < patience():
                    self._next_try = max(self._next_try, time.monotonic() + error.wait)
                if waited + error.wait >= seconds:
                    raise self._gave_up(error, waited) from error
                if waited + error.wait > QUIET_SECONDS:
                    self._announce(error)
            except OSError:
                self._away_since = None
                raise
            else:
                self._away_since = None
                return result
            _sleep(pause * _jitter.uniform(0.5, 1))  # threads must not return as one
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _failed(self, started: float) -> float:
        """Record a failed try, and return when the outage began."""
        with self._lock:
            since = self._away_since
            if since is None or started - self._last_failure > self.forgets_after:
                since = time.monotonic()
            self._away_since = since
            self._last_failure = time.monotonic()
            return since

    def _announce(self, error: TemporaryError) -> None:
        with self._lock:
            now = time.monotonic()
            if self._announced_at is None or now - self._announced_at > 2 * PATIENCE_SECONDS:
                self._announced_at = now
                note(f"Waiting for {self.name}, and trying again for some minutes: {error}")

    def _gave_up(self, error: TemporaryError, waited: float) -> OutageError:
        asked = f" It asks for a pause of {error.wait:.0f} s." if error.wait else ""
        return OutageError(
            redacted(
                f"Gave up on {self.name} after {waited:.0f} s: {str(error).rstrip('.')}.{asked} "
                "Finished work is kept: run the same command again once it answers."
            )
        )
