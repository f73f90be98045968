"""Claims on a name in the store, across machines. A killed holder's claim lapses."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vistaray.pipelines import storage
from vistaray.pipelines.runtime.console import note

RENEW_EVERY_SECONDS = 2.0
LAPSES_SECONDS = 60.0


class TakenError(Exception):
    """A living process holds the claim."""


def _mark(owner: str) -> bytes:
    return f"{owner}\n{uuid.uuid4().hex}".encode()


def _take(path: str, owner: str) -> None:
    seen, since, told = None, time.monotonic(), False
    while True:
        with suppress(FileExistsError):
            return storage.create(path, _mark(owner))
        with suppress(FileNotFoundError):  # released just now
            mark, waited = storage.read_bytes(path), time.monotonic() - since
            if (seen := mark if seen is None else seen) != mark:
                raise TakenError
            if waited > LAPSES_SECONDS or (owner and mark.startswith(f"{owner}\n".encode())):
                storage.remove(path)
                continue
            if waited > 10 and not told:
                note(f"Waiting up to a minute for {path}, which a killed job may have left.")
                told = True
        time.sleep(0.2)


@contextmanager
def claimed(path: str, owner: str = "") -> Iterator[None]:
    """Name an `owner` only if none of its other processes can be holding this claim: one that it
    left behind is then taken at once."""
    _take(path, owner)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_EVERY_SECONDS):
            with suppress(OSError):
                storage.write_bytes(path, _mark(owner))

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with suppress(OSError):  # it will lapse
            storage.remove(path)
