"""MLflow's SQLite database kept on S3: fetched for each use, and sent back under a lock."""

import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from vistaray.pipelines import storage

LOCK_LAPSES_SECONDS = 60


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """S3 creates an object only if it is absent. A holder that was killed loses the lock in
    time."""
    holder, since = None, time.monotonic()
    while True:
        try:
            with storage.s3(path) as (client, bucket, key):
                client.put_object(Bucket=bucket, Key=key, Body=uuid.uuid4().hex, IfNoneMatch="*")
            break
        except FileExistsError:
            current = None
            with suppress(FileNotFoundError):  # released just now
                current = storage.stat(path).version
            if current != holder:
                holder, since = current, time.monotonic()
            elif time.monotonic() - since > LOCK_LAPSES_SECONDS:
                storage.remove(path)
            time.sleep(0.2)
    try:
        yield
    finally:
        storage.remove(path)


def _fetch(remote: str, copy: str) -> str | None:
    """Refresh `copy` in place, since MLflow keeps it open. Returns the version that was read."""
    if not storage.is_file(remote):
        return None
    version = storage.stat(remote).version
    with (
        storage.local(remote) as fresh,
        closing(sqlite3.connect(fresh)) as source,
        closing(sqlite3.connect(copy)) as target,
    ):
        source.backup(target)
    return version


@contextmanager
def borrowed(remote: str, copy: str, write: bool) -> Iterator[None]:
    if not write:
        _fetch(remote, copy)
        yield
        return
    with _locked(f"{remote}.lock"):
        version = _fetch(remote, copy)
        yield
        # The condition protects another job's writes even if our lock has lapsed.
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with storage.s3(remote) as (client, bucket, key):
            client.put_object(Bucket=bucket, Key=key, Body=storage.read_bytes(copy), **condition)
