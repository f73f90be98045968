"""The store's own MLflow database: opening it wherever the store now is, on disk or on S3.

MLflow records absolute paths, so they are rewritten when the store turns out to have been moved or
copied. It also upgrades an older database in place, so a copy of that is kept first.
"""

import os
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache

from filelock import FileLock

from vistaray.pipelines import storage
from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.registry.relocation import relocate
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.storage.claims import claimed

BUSY_SECONDS = 20


def sqlite_uri(file: str) -> str:
    """Escaped as the installed SQLAlchemy reads it, since a path may hold `%` or `?`."""
    from sqlalchemy import URL

    return URL.create("sqlite", database=file).render_as_string()


@cache
def _newest_schema() -> str | None:
    import mlflow.store.db_migrations
    from alembic.script import ScriptDirectory

    return ScriptDirectory(mlflow.store.db_migrations.__path__[0]).get_current_head()


def _other_schema(database: sqlite3.Connection) -> str | None:
    """The database's schema, if it has one and the installed MLflow's differs."""
    if not database.execute(
        "SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'"
    ).fetchone():
        return None
    (schema,) = database.execute("SELECT max(version_num) FROM alembic_version").fetchone()
    return None if schema == _newest_schema() else schema


def _connect(file: str) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(file, timeout=BUSY_SECONDS))


def _is_writable(file: str) -> bool:
    folder = os.path.dirname(file)
    return all(os.access(path, os.W_OK) or not os.path.exists(path) for path in (folder, file))


def follow_move(store: str) -> None:
    """Make a local store's database point at where the store is now, for MLflow's own commands.
    Whatever is wrong with the database is left for the first job that needs it to report."""
    file = f"{store}/mlflow.db"
    if os.path.isfile(file) and _is_writable(file):
        with suppress(sqlite3.Error), _connect(file) as database:
            relocate(database, store)


class Database:
    """One on S3, or in a folder that is read-only, is used through a private copy."""

    def __init__(self, store: str) -> None:
        self.store = store
        self.path = f"{store}/mlflow.db"
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._copy = ""
        self._copied_version: str | None = None
        self._threads = threading.Lock()  # they share the copy

    def exists(self) -> bool:
        return storage.is_file(self.path)

    @contextmanager
    def opened(self, write: bool) -> Iterator[str]:
        """A URI for MLflow to use during the block. Its users take turns."""
        try:
            if storage.is_s3(self.path) and write:
                with self._threads, claimed(f"{self.path}.lock", wait=True):
                    version = self._fetch(for_writing=True)
                    self._copied_version = None  # a failed block leaves the copy unlike any version
                    yield sqlite_uri(self._copy)
                    self._send(version)
            elif storage.is_s3(self.path) or not (write or _is_writable(self.path)):
                with self._threads:
                    self._fetch(for_writing=False)
                    yield sqlite_uri(self._copy)
            else:
                with FileLock(f"{self.path}.lock"):  # jobs that create it at once corrupt it
                    yield self._in_place()
        except sqlite3.Error as error:
            raise TrackingError(f"MLflow's database {self.path} cannot be used: {error}") from None

    def _in_place(self) -> str:
        with _connect(self.path) as database:
            self._back_up_other_schema(database)
            relocate(database, self.store)
        # MLflow keeps a connection open for each URI. If a store is moved away and another takes
        # its place, that one needs a URI of its own, and the inode's number gives it one.
        return f"{sqlite_uri(self.path)}?timeout={BUSY_SECONDS}.{os.stat(self.path).st_ino}"

    def _back_up_other_schema(self, database: sqlite3.Connection) -> None:
        if (schema := _other_schema(database)) is None:
            return
        # Named by its content, so that what a failed upgrade leaves cannot replace a good copy.
        content = database.serialize()
        backup = f"{self.store}/mlflow-{schema}-{storage.digest(content)[:8]}.backup.db"
        storage.write_bytes(backup, content)
        note(f"{self.path} was made by another version of MLflow. A copy is kept as {backup}.")

    def _fetch(self, for_writing: bool) -> str | None:
        """Bring the private copy up to date. Returns the version that it has, if there is one."""
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="vistaray-")
        try:
            version = storage.stat(self.path).version
        except FileNotFoundError:
            self._copy = self._new_copy()
            return None
        if version == self._copied_version:
            return version
        with storage.local(self.path) as fetched, _connect(fetched) as source:
            if for_writing:
                self._back_up_other_schema(source)
            needs_upgrade = _other_schema(source) is not None
            # MLflow keeps the copy open, and checks the schema only of a file that is new to it.
            if needs_upgrade or not self._copy:
                self._copy = self._new_copy()
            with _connect(self._copy) as copy:
                source.backup(copy)
                relocate(copy, self.store)
        # An upgraded copy must never be sent back without the original having been backed up.
        self._copied_version = None if needs_upgrade else version
        return version

    def _new_copy(self) -> str:
        assert self._scratch
        return f"{tempfile.mkdtemp(dir=self._scratch.name)}/mlflow.db"

    def _send(self, version: str | None) -> None:
        try:  # the condition protects another job's writes even if our claim has lapsed
            content = storage.read_bytes(self._copy)
            self._copied_version = storage.put_if_unchanged(self.path, version, content)
        except FileExistsError:
            raise TrackingError(
                f"Another job changed {self.path} while this one was writing to it. Nothing was "
                "overwritten: run the command again."
            ) from None
