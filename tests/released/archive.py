"""Finding things in the unpacked archive of a release, which is the working folder."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
NAMES = ["vistanet-default", "vistanet-paper", "dman-default", "dman-paper"]


def run_id(name):
    with closing(sqlite3.connect("vistaray-data/mlflow.db")) as database:
        return database.execute("SELECT run_uuid FROM runs WHERE name = ?", [name]).fetchone()[0]


def model_of(name):
    return next(Path("vistaray-data/artifacts").glob(f"{run_id(name)}/**/model"))


def unfinished_run(name):
    for marker in Path("vistaray-data/runs").glob("*/run.json"):
        if json.loads(marker.read_text())["run_id"] == run_id(f"{name}-unfinished"):
            return marker.parent
    raise FileNotFoundError(name)
