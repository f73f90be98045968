"""`ray job submit` to two nodes that share only S3, with the cluster's own MLflow server."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME
from mlflow import MlflowClient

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
    table, store, ports = (
        f"{bucket}/data/photos.jsonl",
        f"{bucket}/store",
        (free_port(), free_port()),
    )
    dashboard, mlflow = (f"http://127.0.0.1:{port}" for port in ports)
    (tmp_path / "home").mkdir()
    env = os.environ | {
        "HOME": str(tmp_path / "home"),
        "HF_HOME": HF_HOME,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "a-token-for-this-test",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "MLFLOW_TRACKING_URI": mlflow,
    }

    def submission(*words, program=("-m", "vistaray")):
        submit = [
            Path(sys.executable).with_name("ray"),
            "job",
            "submit",
            "--address",
            dashboard,
            "--working-dir",
            ".",
        ]
        return running(
            [*submit, "--", sys.executable, *program, *words, "--json"],
            cwd=checkout,
            env=env,
        )

    def result_of(job, status=0):
        assert job.wait(600) == status, job.log()
        assert os.environ["AWS_SECRET_ACCESS_KEY"] not in job.log()
        printed = [line for line in job.log().splitlines() if line.startswith("{")]
        assert printed, job.log()
        return json.loads(printed[-1])

    def submit(*words, status=0):
        with submission(*words) as job:
            return result_of(job, status)

    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_files,
        running(
            [
                sys.executable,
                ROOT / "cluster/mlflow_server.py",
                f"{bucket}/mlflow",
                tmp_path / "mlflow",
                ports[1],
            ]
        ) as server,
        running(
            [sys.executable, Path(__file__).with_name("two_nodes.py"), ports[0], ray_files],
            env=env,
            stdin=subprocess.PIPE,
        ) as nodes,
    ):
        answers(
            f"{dashboard}/api/jobs/", headers={"Authorization": f"Bearer {env['RAY_AUTH_TOKEN']}"}
        )
        answers(f"{mlflow}/health")
        assert "vanishes with the job" in submit("train", "dman", table, status=1)["error"]
        (upload,) = Path(ray_files).glob("session_latest/runtime_resources/working_dir_files/*/")
        assert {path.name for path in upload.iterdir()} == {
            "vistaray",
            "jobs",
            "pipelines",
            "models",
        }

        jpegs = tmp_path / "data/photos"
        with submission(jpegs, program=[Path(__file__).with_name("cluster_probe.py")]) as job:
            probed = result_of(job)
        assert "other nodes cannot see it" in probed["refusal"]
        assert (probed["few_cpus"], probed["many_cpus"]) == (True, False)  # whether GPUs decode

        backbone = "--backbone", LIGHT["backbone"], "--image-size", LIGHT["image_size"]
        assert submit("extract", table, *backbone, "--storage", store)["photos"]["encoded"] == 250

        settings = as_options(QUICK_DMAN | {"epochs": 10, "min_steps": 600})
        with submission(
            "train",
            "dman",
            table,
            *settings,
            "--workers",
            2,
            "--gpus-per-worker",
            0,
            "--storage",
            store,
        ) as job:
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

        tuned = submit(
            "tune",
            "dman",
            table,
            *as_options(QUICK_DMAN),
            "--trials",
            2,
            "--gpus-per-worker",
            0.5,
            "--storage",
            store,
        )
        assert (tuned["trials"], tuned["alias"]) == (2, "challenger")
        assert (
            submit("predict", tuned["model_uri"], table, "--output", f"{bucket}/out.parquet")[
                "rows"
            ]
            == 250
        )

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
        assert database.execute("SELECT count(*) FROM model_versions").fetchone() == (2,)
