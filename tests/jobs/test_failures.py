"""Processes are really killed here: only those that these tests started."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import vistaray
from tests.support import (
    LIGHT,
    QUICK_DMAN,
    VISTARAY,
    as_options,
    client_for,
    command,
    processes_marked,
    running,
    runs_of,
    wait_for,
    weights_of,
)
from vistaray import VistarayError
from vistaray.jobs import cli
from vistaray.pipelines.features import extraction
from vistaray.pipelines.inputs import synthetic
from vistaray.pipelines.registry.tracking import Tracker
from vistaray.pipelines.training import checkpoints

# Two long epochs, with checkpoints on the timer inside them.
LONG = QUICK_DMAN | {"epochs": 2, "min_steps": 1500, "checkpoint_minutes": 0.001}
pytestmark = pytest.mark.usefixtures("ray_session")


def ray_processes(title):
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(child.cmdline()):
                found.append(child)
    return found


def steps_saved(store):
    return max(
        (
            checkpoints.load(str(path.parent))[0].step
            for path in Path(store).glob("runs/*/train/checkpoint.safetensors")
        ),
        default=0,
    )


def test_a_run_that_is_interrupted_three_ways_ends_with_the_unbroken_weights(
    social, store, tmp_path
):
    unbroken = vistaray.train("dman", social, set=LONG, name="unbroken", storage=store)
    words = [*VISTARAY, "train", "dman", social, *as_options(LONG), "--storage", tmp_path, "--json"]
    env = os.environ | {"TEST_MARK": uuid.uuid4().hex}
    with running(words, env=env) as driver:
        wait_for(lambda: steps_saved(tmp_path) > 0)
        driver.kill()
        wait_for(lambda: not processes_marked(env["TEST_MARK"]), 90)
    first = steps_saved(tmp_path)
    with running(words, env=env) as driver:
        wait_for(lambda: steps_saved(tmp_path) > first)
        os.killpg(driver.pid, signal.SIGINT)  # as Ctrl-C does
        assert (
            driver.wait(60) == 130
            and "Resuming" in driver.log()
            and "Traceback" not in driver.log()
        )
    assert not processes_marked(env["TEST_MARK"]) and [
        run.info.status for run in runs_of(tmp_path)
    ] == ["KILLED"]

    second = steps_saved(tmp_path)

    def kill_the_worker():
        wait_for(lambda: steps_saved(tmp_path) > second)
        (worker,) = ray_processes("ray::work")
        worker.kill()
        return steps_saved(tmp_path)

    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(kill_the_worker)
        resumed = vistaray.train("dman", social, set=LONG, storage=tmp_path)
        assert third.result() < 1500
    for name, weights in weights_of(unbroken.model_uri, store).items():
        np.testing.assert_array_equal(weights_of(resumed.model_uri, tmp_path)[name], weights, name)
    (run,) = runs_of(tmp_path)
    assert [
        point.step
        for point in client_for(tmp_path).get_metric_history(run.info.run_id, "train_loss")
    ] == [1, 2]
    assert run.info.status == "FINISHED" and not [*tmp_path.glob("runs/*")]


def test_extraction_outlives_a_killed_actor(tmp_path, monkeypatch):
    table = synthetic.social_photos(tmp_path, 300)
    monkeypatch.setattr(extraction, "PHOTO_CHUNK", 4)

    def kill_an_actor():
        wait_for(lambda: [*tmp_path.glob("store/features/*/*-regions/*.keys")])
        ray_processes("MapWorker")[0].kill()
        return len([*tmp_path.glob("store/features/*/*-regions/*.keys")])

    with ThreadPoolExecutor(1) as pool:
        shards_at_death = pool.submit(kill_an_actor)
        assert vistaray.extract(table, storage=tmp_path / "store", **LIGHT).photos["encoded"] == 300
        assert shards_at_death.result() < 75
    assert vistaray.extract(table, storage=tmp_path / "store", **LIGHT).photos["cached"] == 300


def test_a_model_outlives_mlflow_and_a_changed_job_starts_afresh(social, tmp_path, capsys):
    """The registry's table goes missing while the run trains."""

    def rename(old, new):
        with closing(sqlite3.connect(tmp_path / "mlflow.db", timeout=30)) as database:
            database.execute(f"ALTER TABLE {old} RENAME TO {new}")

    breaker = threading.Thread(
        target=lambda: (
            wait_for(lambda: [*tmp_path.glob("runs/*/run.json")])
            and rename("model_versions", "away")
        )
    )
    breaker.start()
    with pytest.raises(VistarayError, match="safe in"):
        vistaray.train("dman", social, set=QUICK_DMAN, storage=tmp_path)
    breaker.join()
    rename("away", "model_versions")
    (kept,) = tmp_path.glob("runs/*/model")
    score, (failed,) = vistaray.evaluate(kept, social).metrics["map"], runs_of(tmp_path)

    other = vistaray.train("dman", social, set=QUICK_DMAN | {"seed": 1}, storage=tmp_path)
    assert "Resuming" not in capsys.readouterr().err and other.run_id != failed.info.run_id
    again = vistaray.train("dman", social, set=QUICK_DMAN, storage=tmp_path)
    assert again.run_id == failed.info.run_id and again.metrics["test"]["map"] == pytest.approx(
        score, abs=1e-3
    )


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, and a function that sets how many megabytes it has free."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "none", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")

    def leave(megabytes):
        size = shutil.disk_usage(disk).used + int(megabytes * 1e6)
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)

    yield disk, leave
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_loses_nothing_that_was_finished(social, small_disk, capfd):
    disk, leave = small_disk
    Tracker(str(disk)).start("earlier", {}, {})
    settings = as_options(QUICK_DMAN | {"classifier": "embedding"})
    words = ["train", "dman", str(social), *settings, "--storage", str(disk)]
    leave(1)  # one chunk of photos fits
    assert cli.run(words) == 1 and "The disk is full" in capfd.readouterr().err
    leave(100)
    counts = vistaray.extract(social, storage=disk, **LIGHT).photos
    assert counts["cached"] and counts["encoded"]

    leave(6.5)  # the checkpoints fit, and the model does not
    assert cli.run(words) == 1 and "The disk is full" in capfd.readouterr().err
    (checkpoint,) = disk.glob("runs/*/train/checkpoint.safetensors")
    assert checkpoints.load(str(checkpoint.parent))[0].finished
    leave(100)
    assert cli.run(words) == 0 and "Resuming" in capfd.readouterr().err
    assert vistaray.evaluate("models:/dman-photos@champion", social, storage=disk).rows
    assert not [*disk.rglob("*.partial")]


def test_the_same_job_twice_at_once_gives_two_whole_models(social, tmp_path):
    """The second seems to be on another machine: it sees none of the first one's local locks."""
    (other := tmp_path / "other").mkdir()
    settings, store = QUICK_DMAN | {"min_steps": 400}, tmp_path / "store"
    words = [*VISTARAY, "train", "dman", social, *as_options(settings), "--storage", store]
    with running(words, env=os.environ | {"TMPDIR": str(other)}) as first:
        wait_for(lambda: [*store.glob("runs/*/run.json")])
        second = vistaray.train("dman", social, set=settings, storage=store)
        assert first.wait(300) == 0, first.log()
    assert [run.info.status for run in runs_of(store)] == ["FINISHED"] * 2
    one, two = (weights_of(f"models:/dman-photos/{number}", store) for number in (1, 2))
    assert second.photos["encoded"] == 0 and all(np.array_equal(one[k], two[k]) for k in one)


def test_a_card_that_torch_cannot_use_is_named_and_a_failure_keeps_rays_logs(social, tmp_path):
    """Ray counts a GPU here, as it would one with too old a driver."""
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "0"}
    words = ["train", "dman", social, *as_options(QUICK_DMAN | {"lr": 1e30}), "--storage", tmp_path]
    said = command(*words, expect=1, env=env).stderr
    cores = len(psutil.Process().cpu_affinity())
    assert "GPU cannot be used" in said and f"{cores} CPU(s) and 0 GPU(s)" in said
    assert "learning rate" in said  # so it did train
    logs = Path(re.search(r"Ray's logs are in (.*)\.", said)[1])
    assert (logs / "raylet.out").exists()
    shutil.rmtree(logs.parents[1])
