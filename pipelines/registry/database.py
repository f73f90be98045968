"""MLflow's SQLite database kept on S3: fetched for each use, and sent back under a lock."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from vistaray.pipelines import storage
from vistaray.pipelines.storage.claims import TakenError, claimed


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
    with ExitStack() as stack:
        while True:
            with suppress(TakenError):
                stack.enter_context(claimed(f"{remote}.lock"))
                break
        version = _fetch(remote, copy)
        yield
        # The condition protects another job's writes even if our lock has lapsed.
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with storage.s3(remote) as (client, bucket, key):
            client.put_object(Bucket=bucket, Key=key, Body=storage.read_bytes(copy), **condition)
