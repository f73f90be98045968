"""An MLflow server on loopback whose database outlives the machine.

    python mlflow_server.py s3://BUCKET/mlflow LOCAL_FOLDER [PORT]

Artifacts go straight to S3. The SQLite database is fetched from there at the start, and sent back
within seconds of each change. This runs on the head before any job, so it cannot import vistaray.
"""

import fcntl
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import boto3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError

SAVE_EVERY_SECONDS = 5


def main(remote: str, folder: str, port: str = "5000") -> None:
    bucket, _, key = f"{remote.removeprefix('s3://').rstrip('/')}/mlflow.db".partition("/")
    database, s3 = Path(folder).expanduser().absolute() / "mlflow.db", boto3.client("s3")
    database.parent.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(database.parent, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return  # `ray up` was run again on a live cluster
    if not database.exists() and s3.list_objects_v2(Bucket=bucket, Prefix=key).get("Contents"):
        s3.download_file(bucket, key, str(database))

    saved = 0

    def save() -> None:
        nonlocal saved
        if database.exists() and (changed := database.stat().st_mtime_ns) != saved:
            copy = str(database.with_name("copy.db"))
            with (
                closing(sqlite3.connect(database)) as live,
                closing(sqlite3.connect(copy)) as still,
            ):
                live.backup(still)
            try:
                s3.upload_file(copy, bucket, key)
                saved = changed
            except (Boto3Error, BotoCoreError, ClientError) as error:
                print(f"The database was not saved, and will be tried again: {error}", flush=True)

    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
    command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{database}"]
    command += ["--no-serve-artifacts", "--default-artifact-root", f"{remote}/artifacts"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    quiet["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    server = subprocess.Popen(command, env=os.environ | quiet, start_new_session=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while server.poll() is None:
            time.sleep(SAVE_EVERY_SECONDS)
            save()
    except KeyboardInterrupt:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()
    save()


if __name__ == "__main__":
    main(*sys.argv[1:])
