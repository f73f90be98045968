"""Telling a web server that is away for now from a link that is dead.

Every failure that may pass is tried again for minutes. What still fails then is one of two things:
- An outage, which fails the job: the server is throttling, or a URL that it did answer has stopped
  working too.
- A dead link, which makes one photo unreadable: the server never answered, or answers for others.

So a host that dies for good fails one job, and counts as dead when that job is run again.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit

from vistaray.pipelines.storage.outages import (
    OutageError,
    Service,
    TemporaryError,
    in_threads,
    patience,
)

PATIENCE_SECONDS = 120.0
# A scraped table may hold thousands of dead links. After this many separate waits have ended in
# one, the rest get less time. An outage still gets all of it.
FULL_WAITS = 3
SHORT_PATIENCE_SECONDS = 10.0
# A dead host is left alone for this many times as long as a try takes, which matters if it is slow.
REST_FACTOR = 20
KNOCKS_AT_ONCE = 32
# How the reason for every dead link begins.
NO_ANSWER = "no answer"
T = TypeVar("T")


class ThrottledError(TemporaryError):
    """The server is there, and asks for fewer requests."""


class _DeadLinkError(Exception):
    """One URL keeps failing, and no outage explains it."""


class _Host:
    def __init__(self, name: str) -> None:
        self.name = name
        self.service = Service(name, forgets_after=10 * PATIENCE_SECONDS)
        self.known_good: Callable[[], object] | None = None  # repeats a request that worked
        self.try_seconds = 0.0
        self.resting_until = 0.0
        self.reason = ""

    def timed(self, attempt: Callable[[], T]) -> T:
        started = time.monotonic()
        try:
            return attempt()
        finally:
            self.try_seconds = time.monotonic() - started

    def wait_for(self, attempt: Callable[[], T], seconds: float) -> T:
        try:
            return self.service.call(attempt, seconds)
        except OutageError as error:
            if isinstance(error.__cause__, ThrottledError):
                advice = "If it always refuses, take its photos out of the table."
                raise OutageError(f"{error} {advice}") from None
            if self.has_gone_away():
                raise
            reason = str(error.__cause__)
        if self.known_good:
            with suppress(OutageError):  # the server may have come back just now
                return self.service.call(attempt, 0)
        raise _DeadLinkError(reason)

    def has_gone_away(self) -> bool:
        if known_good := self.known_good:
            try:
                self.service.call(known_good, 0)
            except OutageError:
                return True
            except OSError:  # a refusal is an answer
                return False
        return False


class Hosts:
    """What this process has learned of the servers that it asked."""

    def __init__(self) -> None:
        self._hosts: dict[str, _Host] = {}
        self._waits_in_vain = 0
        self._last_wait_ended = 0.0

    def _host(self, url: str) -> _Host:
        name = urlsplit(url).netloc.rpartition("@")[2].lower()
        return self._hosts.get(name) or self._hosts.setdefault(name, _Host(name))

    def has_answered(self, url: str) -> bool:
        return self._host(url).known_good is not None

    def request(self, url: str, attempt: Callable[[], T], again: Callable[[], object]) -> T:
        """Repeat `attempt` as the module describes. A dead link raises OSError. `again` is a cheap
        request for the same URL, to learn later whether the server is still there."""
        host = self._host(url)
        started = time.monotonic()
        if started < host.resting_until:
            raise OSError(host.reason)
        waits = [patience(PATIENCE_SECONDS)]
        if self._waits_in_vain >= FULL_WAITS:
            waits.insert(0, min(SHORT_PATIENCE_SECONDS, waits[0]))
        timed = partial(host.timed, attempt)
        for seconds in waits:
            try:
                result = host.wait_for(timed, seconds)
            except _DeadLinkError as error:
                raise self._dead_link(host, str(error), started) from None
            except OutageError as error:
                outage = error
            else:
                host.known_good = again
                return result
        self._hosts.pop(host.name, None)  # the next job starts afresh with it
        raise outage

    def _dead_link(self, host: _Host, reason: str, started: float) -> OSError:
        now = time.monotonic()
        if started > self._last_wait_ended and now - started > SHORT_PATIENCE_SECONDS:
            self._waits_in_vain += 1
            self._last_wait_ended = now
        host.reason = f"{NO_ANSWER}: {reason}"
        if host.known_good is None:
            host.resting_until = now + REST_FACTOR * host.try_seconds
        return OSError(host.reason)

    def check_still_there(self, urls: Iterable[str]) -> None:
        """For links that a worker found dead. That worker may have started during an outage, and
        so never have heard from a server that answered this process."""
        for host in {self._host(url) for url in urls}:
            if host.has_gone_away():
                self._hosts.pop(host.name, None)
                raise OutageError(
                    f"{host.name} has stopped answering. Finished work is kept: run the same "
                    "command again once it is back."
                )

    def knock(self, urls: Iterable[str], ask: Callable[[str], object]) -> None:
        """Try each host once, so that the waits for those that are away run side by side."""

        def try_once(url: str) -> None:
            with suppress(OutageError, OSError):
                self._host(url).service.call(partial(ask, url), 0)

        first_urls: dict[_Host, str] = {}
        for url in urls:
            with suppress(ValueError):  # it is no URL, as will be reported
                first_urls.setdefault(self._host(url), url)
        if len(first_urls) > 1:
            in_threads(try_once, first_urls.values(), KNOCKS_AT_ONCE)
