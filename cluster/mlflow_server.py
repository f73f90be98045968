"""An MLflow server on loopback whose database outlives the machine.

Artifacts go straight to S3. The SQLite database is fetched from there at the start, and sent back
within seconds of each change. This runs on the head before any job, so it cannot import vistaray.
"""

import argparse
import fcntl
import hashlib
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import boto3
import urllib3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from sqlalchemy import URL

SAVE_EVERY_SECONDS = 5
START_SECONDS = 300
LOG_LINES_SHOWN = 30
MLFLOW = [sys.executable, "-m", "mlflow"]
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
log = logging.getLogger("mlflow_server")


def schema_of(file: Path) -> str | None:
    with closing(sqlite3.connect(file)) as database:
        if ("alembic_version",) not in database.execute("SELECT name FROM sqlite_master"):
            return None
        return database.execute("SELECT max(version_num) FROM alembic_version").fetchone()[0]


def installed_schema() -> str | None:
    import mlflow.store.db_migrations
    from alembic.script import ScriptDirectory

    return ScriptDirectory(mlflow.store.db_migrations.__path__[0]).get_current_head()


class Database:
    """The live file, and its copy on S3."""

    def __init__(self, remote: str, folder: Path) -> None:
        self.bucket, _, self.key = f"{remote.removeprefix('s3://')}/mlflow.db".partition("/")
        self.file = folder / "mlflow.db"
        self.copy = folder / "copy.db"
        self.uri = URL.create("sqlite", database=str(self.file)).render_as_string()
        self.s3 = boto3.client("s3")
        self.saved_at = 0
        self.own_version: str | None = None  # on S3, that the live file came from or was saved as

    def _stored_version(self) -> str | None:
        listed = self.s3.list_objects_v2(Bucket=self.bucket, Prefix=self.key).get("Contents", [])
        return next((item["ETag"].strip('"') for item in listed if item["Key"] == self.key), None)

    def prepare(self) -> None:
        """Fetch it if need be. One that another version of MLflow made is backed up, since
        upgrading it locks that version out."""
        if version := self._stored_version():
            self.s3.download_file(self.bucket, self.key, str(self.copy))
            if self.file.exists():
                self._back_up_other_schema(self.copy)
            else:
                self.copy.replace(self.file)
                self.own_version = version
        if self.file.exists() and self._back_up_other_schema(self.file):
            subprocess.run([*MLFLOW, "db", "upgrade", self.uri], check=True)

    def _back_up_other_schema(self, file: Path) -> bool:
        schema = schema_of(file)
        if schema in (None, installed_schema()):
            return False
        # Named by its content, so that what a failed upgrade leaves cannot replace a good copy.
        digest = hashlib.sha256(file.read_bytes()).hexdigest()[:8]
        backup = f"{self.key.removesuffix('.db')}-{schema}-{digest}.backup.db"
        self.s3.upload_file(str(file), self.bucket, backup)
        log.warning("Another version's database is kept as s3://%s/%s", self.bucket, backup)
        return True

    def _replace_stored(self) -> None:
        """What another server has saved meanwhile is backed up first."""
        version = self._stored_version()
        if version not in (None, self.own_version):
            backup = f"{self.key.removesuffix('.db')}-replaced-{version}.backup.db"
            self.s3.copy({"Bucket": self.bucket, "Key": self.key}, self.bucket, backup)
            log.warning("The database that was there is kept as s3://%s/%s", self.bucket, backup)
        unchanged = {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
        with self.copy.open("rb") as body:
            saved = self.s3.put_object(Bucket=self.bucket, Key=self.key, Body=body, **unchanged)
        self.own_version = saved["ETag"].strip('"')

    def save(self) -> None:
        changed_at = self.file.stat().st_mtime_ns
        if changed_at == self.saved_at:
            return
        try:
            with (
                closing(sqlite3.connect(self.file)) as live,
                closing(sqlite3.connect(self.copy)) as copy,
            ):
                live.backup(copy)
            self._replace_stored()
            self.saved_at = changed_at
        except (Boto3Error, BotoCoreError, ClientError, sqlite3.Error) as error:
            log.warning("The database was not saved, and will be tried again: %s", error)


def answers(port: int) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        url = f"http://127.0.0.1:{port}/health"
        return urllib3.request("GET", url, retries=False, timeout=2).status == 200
    return False


def comes_up(process: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() in (None, 0) and time.monotonic() < deadline:
        if answers(port):
            return True
        time.sleep(0.2)
    return False


def run_until_it_stops(database: Database, remote: str, port: int) -> None:
    if answers(port):
        sys.exit(f"Another server is using port {port}.")
    command = [*MLFLOW, "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", database.uri]
    command += ["--no-serve-artifacts", "--default-artifact-root", f"{remote}/artifacts"]
    server = subprocess.Popen(command, start_new_session=True)
    started = False  # the database of a server that never started is not fit to be saved
    try:
        started = comes_up(server, port)
        if not started:
            sys.exit(f"The MLflow server did not start (exit status {server.poll()}).")
        while server.poll() is None:
            time.sleep(SAVE_EVERY_SECONDS)
            database.save()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
        if started:
            database.save()


def serve(remote: str, folder: Path, port: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return  # `ray up` was run again on a live cluster
    os.environ.update(QUIET)
    database = Database(remote, folder)
    database.prepare()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            run_until_it_stops(database, remote, port)
            log.error("The MLflow server stopped, and is being started again.")
            time.sleep(SAVE_EVERY_SECONDS)  # for its workers to give up the port


def serve_in_background(remote: str, folder: Path, port: int, log_file: Path) -> None:
    """Returns once the server answers, or else fails with the end of its log."""
    with log_file.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, __file__, remote, folder, str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    if not comes_up(process, port):
        process.terminate()
        lines = log_file.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        sys.exit("\n".join([*lines, f"MLflow did not start. Its whole log is {log_file}."]))
    print(f"MLflow is at http://127.0.0.1:{port}. Its log is {log_file}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("remote", help="s3://BUCKET/mlflow")
    parser.add_argument("folder", type=Path, help="a local folder for the live database")
    parser.add_argument("port", type=int, nargs="?", default=5000)
    parser.add_argument("--background", type=Path, metavar="LOG", help="return once it answers")
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    remote = options.remote.rstrip("/")
    folder = options.folder.expanduser().absolute()
    if options.background:
        serve_in_background(remote, folder, options.port, options.background.expanduser())
    else:
        serve(remote, folder, options.port)


if __name__ == "__main__":
    main()
