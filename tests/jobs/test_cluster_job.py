"""`ray job submit` to two nodes that share only S3, with the cluster's own MLflow server."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.jobs.clusters import Dashboard, result_of
from tests.support import (
    LIGHT,
    QUICK_DMAN,
    ROOT,
    answers,
    as_options,
    command,
    free_port,
    running,
    wait_for,
)
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import synthetic


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(
        ROOT,
        folder,
        symlinks=True,
        ignore=shutil.ignore_patterns(".venv", ".git", "*_cache", "vistaray-data"),
    )
    (folder / ".env").write_text("SECRET=1")
    (folder / "reviews.csv").write_text("text,label")
    return folder


@pytest.mark.usefixtures("ray_session")  # another Ray on the machine, which no job may join
def test_jobs_on_a_two_node_cluster(bucket, checkout, tmp_path):
    synthetic.social_photos(tmp_path / "data", 250)
    storage.copy_folder(str(tmp_path / "data"), f"{bucket}/data")
    table, store = f"{bucket}/data/photos.jsonl", f"{bucket}/store"
    mlflow_port = free_port()
    mlflow = f"http://127.0.0.1:{mlflow_port}"
    cluster = Dashboard(tmp_path / "home", MLFLOW_TRACKING_URI=mlflow)
    submit = partial(cluster.submit, upload=checkout)

    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_files,
        running(
            [
                sys.executable,
                ROOT / "cluster/mlflow_server.py",
                f"{bucket}/mlflow",
                tmp_path / "mlflow",
                mlflow_port,
            ]
        ) as server,
        running(
            [sys.executable, Path(__file__).with_name("two_nodes.py"), cluster.port, ray_files],
            env=cluster.env,
            stdin=subprocess.PIPE,
        ) as nodes,
    ):
        cluster.wait_until_up()
        answers(f"{mlflow}/health")
        assert "vanishes with the job" in submit("train", "dman", table, status=1)["error"]
        (upload,) = Path(ray_files).glob("session_latest/runtime_resources/working_dir_files/*/")
        assert {path.name for path in upload.iterdir()} == {
            "vistaray",
            "jobs",
            "pipelines",
            "models",
        }

        probed = submit(tmp_path, program=[Path(__file__).with_name("cluster_probe.py")])
        assert "other nodes cannot see it" in probed["refusal"]

        backbone = "--backbone", LIGHT["backbone"], "--image-size", LIGHT["image_size"]
        assert submit("extract", table, *backbone, "--storage", store)["photos"]["encoded"] == 250

        settings = as_options(QUICK_DMAN | {"epochs": 10, "min_steps": 600})
        words = "train", "dman", table, *settings, "--workers", 2, "--storage", store
        with cluster.submission(*words, upload=checkout) as job:
            wait_for(
                lambda: (
                    job.poll() is not None
                    or any("checkpoint" in e.path for e in storage.listing(f"{store}/runs"))
                ),
                300,
            )
            print(file=nodes.stdin, flush=True)  # a whole node dies, and a new one joins
            trained = result_of(job)
        assert trained["photos"]["cached"] == 250 and trained["metrics"]["test"]["map"] > 0.9
        assert (tmp_path / "home/node-1").exists()
        run = MlflowClient(mlflow).get_run(trained["run_id"])
        assert len(
            set(run.data.tags["rank_nodes"].split())
        ) == 2 and run.info.artifact_uri.startswith(bucket)
        assert os.environ["AWS_SECRET_ACCESS_KEY"] not in str(run)

        assert trained["resources"]["train"] == {"workers": 2, "device": "cpu", "nodes": 2}
        assert "steps" in trained["log"] and "epoch" in trained["log"]
        output = f"{bucket}/out.parquet"
        assert submit("predict", trained["model_uri"], table, "--output", output)["rows"] == 250

        elsewhere = os.environ | {"MLFLOW_TRACKING_URI": mlflow}
        scored = command(
            "evaluate", "models:/dman-photos@champion", table, "--json", env=elsewhere, cwd=tmp_path
        )
        assert json.loads(scored.stdout)["metrics"]["map"] == pytest.approx(
            trained["metrics"]["test"]["map"], abs=1e-3
        )
        server.terminate()
        server.wait(60)
    with (
        storage.local(f"{bucket}/mlflow/mlflow.db") as saved,
        closing(sqlite3.connect(saved)) as database,
    ):
        assert database.execute("SELECT count(*) FROM model_versions").fetchone() == (1,)
