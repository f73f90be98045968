"""Rewriting the absolute paths in a store's MLflow database, after the store is moved or copied."""

import os
import re
import sqlite3
from urllib.parse import quote, unquote

from vistaray.pipelines import storage

EXPERIMENT = "vistaray"
# An experiment's tag, "true" if its artifacts are in the store and so move with it.
IN_STORE_TAG = "vistaray.artifacts_in_store"
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def artifact_root(store: str) -> str:
    """The store's folder of artifacts, as MLflow must be given it. MLflow takes a key on S3 as it
    is, and unescapes a local path."""
    root = f"{store}/artifacts"
    return root if storage.is_s3(root) else re.sub("[%?#]", lambda sign: quote(sign[0]), root)


def local_folder(uri: str) -> str | None:
    """The folder that MLflow means by an artifact URI, if it is a local one."""
    path = uri.removeprefix("file://")
    return unquote(path) if os.path.isabs(path) else None


def relocate(database: sqlite3.Connection, store: str) -> None:
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if not tables >= {"experiments", "experiment_tags", "runs", "tags"}:
        return  # MLflow has yet to fill it
    root = artifact_root(store)
    elsewhere = database.execute(
        "SELECT experiment_id, name, artifact_location FROM experiments "
        "WHERE artifact_location != ? AND artifact_location LIKE '%/artifacts'",
        [root],
    ).fetchall()
    for experiment, name, old_root in elsewhere:
        if not _moves_with_store(database, store, experiment, name):
            continue
        with database:  # one transaction
            database.execute(
                "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) "
                "VALUES (?, 'true', ?)",
                [IN_STORE_TAG, experiment],
            )
            for table, column in PATH_COLUMNS:
                if table in tables:
                    _replace_root(database, table, column, old_root, root)


def _replace_root(
    database: sqlite3.Connection, table: str, column: str, old: str, new: str
) -> None:
    database.execute(
        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
        f"WHERE instr({column} || '/', :old || '/') = 1",
        {"old": old, "new": new},
    )


def _moves_with_store(database: sqlite3.Connection, store: str, experiment: int, name: str) -> bool:
    """False for an experiment that the user gave an artifact location of its own."""
    tag = database.execute(
        "SELECT value FROM experiment_tags WHERE experiment_id = ? AND key = ?",
        [experiment, IN_STORE_TAG],
    ).fetchone()
    if tag:
        return bool(tag[0] == "true")
    # Version 0.1.0 left no tag. It made an experiment only along with a run that has a fingerprint.
    runs = database.execute(
        "SELECT run_uuid, status FROM runs JOIN tags USING (run_uuid) "
        "WHERE experiment_id = ? AND key = 'data_fingerprint'",
        [experiment],
    ).fetchall()
    finished = [run for run, status in runs if status == "FINISHED"]
    if name == EXPERIMENT or not finished:
        return bool(runs)
    return any(storage.listing(f"{store}/artifacts/{run}") for run in finished)
