"""Helpers for the tests."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import urllib3
from safetensors.numpy import load_file

from vistaray.pipelines.registry.database import sqlite_uri

ROOT = Path(__file__).parent.parent
LIGHT = {"backbone": "mobilenetv3_small_100.lamb_in1k", "image_size": 96}
# With no text encoder to load, these are the quickest real runs.
QUICK_VISTANET = LIGHT | {"epochs": 3, "word_size": 16, "hidden_size": 8, "attention_size": 16}
QUICK_DMAN = LIGHT | {
    "tag_encoder": None,
    "epochs": 3,
    "min_steps": 0,
    "batch_size": 16,
    "hidden_size": 16,
}
VISTARAY = [sys.executable, "-m", "vistaray"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=180, ignoring=()):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(ignoring):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"{condition} did not come true")


def answers(url, **options):
    wait_for(
        lambda: urllib3.request("GET", url, retries=False, **options).status == 200,
        ignoring=urllib3.exceptions.HTTPError,
    )


@contextmanager
def running(command, **options):
    """A process with its output in `.log()`. It and its descendants end with the block."""
    with tempfile.TemporaryFile("a+") as log:
        options = {"stdout": log, "stderr": log, "text": True} | options
        process = subprocess.Popen([*map(str, command)], start_new_session=True, **options)
        process.log = lambda: (log.seek(0), log.read())[1]
        try:
            yield process
        finally:
            kill_tree(process)


def kill_tree(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os.kill(process.pid, signal.SIGKILL)
    process.wait()


def command(*words, expect=0, **options):
    done = subprocess.run(
        [*VISTARAY, *map(str, words)], capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done


def as_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def read_rows(path, split=None):
    """With photo paths made absolute, so that the rows can be written anywhere."""
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    for row in rows:
        if "photos" in row:
            row["photos"] = [str(Path(path).parent / photo) for photo in row["photos"]]
        if "photo" in row:
            row["photo"] = str(Path(path).parent / row["photo"])
    return [row for row in rows if split in (None, row.get("split"))]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def client_for(store):
    from mlflow import MlflowClient

    uri = sqlite_uri(f"{store}/mlflow.db")
    return MlflowClient(uri, uri)


def folder_of(uri, store):
    from vistaray.pipelines.registry.models import model_folder

    with model_folder(uri, str(store)) as folder:
        return folder


def weights_of(uri, store):
    return load_file(f"{folder_of(uri, store)}/network.safetensors")


def numbers(records, key):
    return np.array([[*record[key].values()] for record in records])


def processes_marked(mark):
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        if (process.info["environ"] or {}).get("TEST_MARK") == mark and process.info[
            "status"
        ] != "zombie":
            found.append(process)
    return found


def children(store, run_id):
    client = client_for(store)
    return client.search_runs(
        [client.get_run(run_id).info.experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'"
    )


def runs_of(store):
    client = client_for(store)
    return client.search_runs([client.get_experiment_by_name("vistaray").experiment_id])
