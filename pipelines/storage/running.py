"""Which jobs are using a store, so that pruning spares what they need.

A job first says that it is there, and then waits for any pruning to end. Pruning first says that it
has begun, and then looks for jobs. So whichever of them comes second finds the other.
"""

import errno
import fcntl
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from vistaray.pipelines import storage
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.storage.claims import Claim, claimed, owner_of

FOLDER = "running"
# A job on another machine counts as running for this long after its last sign of life. That is
# longer than it waits for an outage to end, and leaves room for clocks that disagree.
SILENT_SECONDS = 600


def is_locked(path: str) -> bool | None:
    """Whether a process on this machine holds a lock file. None if there is no telling."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def is_alive(claim: storage.Entry) -> bool:
    """Whether a claim's holder is running. An owner is written HOST:LOCK_FILE, so on its own
    machine the answer is certain, even for a job that is suspended or was killed just now."""
    try:
        host, _, lock = owner_of(storage.read_bytes(claim.path)).partition(":")
    except FileNotFoundError:
        return False
    locked = is_locked(lock) if host == socket.gethostname() and os.path.isfile(lock) else None
    return time.time() - claim.modified < SILENT_SECONDS if locked is None else locked


@contextmanager
def _this_process() -> Iterator[str]:
    with tempfile.NamedTemporaryFile(prefix="vistaray-", suffix=".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield f"{socket.gethostname()}:{lock.name}"


def _pruning_claim(store: str) -> str:
    return f"{store}/{FOLDER}/prune"


def _is_being_pruned(store: str) -> bool:
    with suppress(FileNotFoundError):
        return is_alive(storage.stat(_pruning_claim(store)))
    return False


@contextmanager
def in_use(store: str) -> Iterator[None]:
    """Hold this for as long as a job needs the store's features."""
    with _this_process() as owner, claimed(f"{store}/{FOLDER}/{uuid.uuid4().hex}.claim", owner):
        if _is_being_pruned(store):
            note(f"Waiting for `vistaray store prune` to finish with {store}.")
            while _is_being_pruned(store):
                time.sleep(1)
        yield


@contextmanager
def keeping_jobs_out(store: str) -> Iterator[Claim | None]:
    """Jobs that start during the block wait for its end. On a full disk, where pruning is needed
    most, there is no claim; but neither can a job start."""
    with ExitStack() as stack:
        claim = None
        try:
            owner = stack.enter_context(_this_process())
            claim = stack.enter_context(claimed(_pruning_claim(store), owner, wait=True))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        yield claim
