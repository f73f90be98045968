"""MLflow in a store that moves, behind a server, and when it is broken or of another version."""

import os
import re
import runpy
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from alembic import command as alembic
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.store.db.utils import _get_alembic_config

import vistaray
from tests.faults import proxy_to, s3_error
from tests.support import ROOT, answers, free_port, running, wait_for
from vistaray import InputError, VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.registry import models
from vistaray.pipelines.registry.database import sqlite_uri
from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.registry.tracking import Tracker

SERVER = [sys.executable, ROOT / "cluster/mlflow_server.py"]
ODD_NAME = "été 100%41"


@pytest.fixture
def register(tmp_path):
    def register(store, content, resume=None):
        storage.write_bytes(f"{tmp_path}/model/file", content)
        storage.check_writable(store)
        tracker = Tracker(store)
        tracker.check()
        run = tracker.start("run", {}, {}, resume)
        models.register(run, f"{tmp_path}/model", "toy", {})
        return run

    return register


def content_of(uri, store):
    with models.model_folder(uri, store) as folder:
        return Path(folder, "file").read_bytes()


def copy(source, target):
    with storage.local(source) as folder:
        storage.copy_folder(folder, target)


def test_a_store_can_be_copied_and_moved_between_disk_and_s3(register, bucket, tmp_path):
    places = [f"{tmp_path}/first", f"{tmp_path}/{ODD_NAME} #?", f"{bucket}/{ODD_NAME}"]
    places.append(places[0])  # where MLflow still has the old file open
    register(places[0], b"0")
    unfinished = Tracker(places[0]).start("unfinished", {}, {})
    unfinished.log_folder(f"{tmp_path}/model", "early")
    for step, (old, new) in enumerate(pairwise(places), 1):
        copy(old, new)
        before = storage.listing(old)
        register(new, str(step).encode(), unfinished.id if step == 1 else None)
        assert storage.listing(old) == before
        storage.remove(old)
        contents = [content_of(f"models:/toy/{number + 1}", new) for number in range(step + 1)]
        assert contents == [str(number).encode() for number in range(step + 1)]
        assert not storage.listing(old)
    assert sorted(os.listdir(tmp_path)) == ["first", "model"]


def test_mlflow_itself_finds_the_models_of_a_moved_store_of_0_1_0(released, tmp_path):
    store = shutil.move("vistaray-data", tmp_path / ODD_NAME)
    vistaray.store("size", storage=store)
    uri = sqlite_uri(f"{store}/mlflow.db")
    model = "models:/dman-default@champion"
    source = MlflowClient(uri, uri).get_model_version_download_uri("dman-default", "1")
    folder = download_artifacts(source)
    assert Path(folder, "MLmodel").is_file() and Path(folder).is_relative_to(store)
    assert len(vistaray.load(model, storage=store).predict("dman.jsonl")) == 40


def test_a_read_only_copy_opens_and_is_left_alone(released, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write anywhere
    store = os.path.abspath("vistaray-data")
    before = storage.listing(store)
    with models.model_folder("models:/dman-default/1", store) as folder:
        assert folder.startswith(store)
    assert storage.listing(store) == before


def test_an_artifact_location_of_the_users_own_does_not_move(register, tmp_path):
    with Tracker(f"{tmp_path}/store").client() as client:
        client.create_experiment("vistaray", f"{tmp_path}/team/artifacts")
    register(f"{tmp_path}/store", b"kept")
    shutil.move(tmp_path / "store", tmp_path / "moved")
    assert content_of("models:/toy/1", f"{tmp_path}/moved") == b"kept"
    shutil.rmtree(tmp_path / "team")
    with pytest.raises(InputError, match="its files are missing"):
        content_of("models:/toy/1", f"{tmp_path}/moved")


def test_a_champion_that_has_changed_is_not_replaced(register, tmp_path):
    tracker = Tracker(store := f"{tmp_path}/store")
    for content in (b"1", b"2", b"3"):
        register(store, content)
    models.make_champion("toy", "2", tracker, expected="1")
    with pytest.raises(VistarayError, match="changed from version 1 to version 2"):
        models.make_champion("toy", "3", tracker, expected="1")
    assert models.champion_of("toy", tracker) == "2"


def test_the_check_finds_what_would_lose_a_model(bucket, tmp_path, monkeypatch):
    tracker = Tracker(str(tmp_path))
    tracker.check()
    assert not storage.listing(f"{tmp_path}/artifacts")
    (tmp_path / "file").touch()
    with tracker.client() as client:
        client.delete_experiment(client.get_experiment_by_name("vistaray").experiment_id)
        client.create_experiment("disk", f"{tmp_path}/file/artifacts")
        client.create_experiment("s3", bucket)
    with pytest.raises(InputError, match="'vistaray' has been deleted"):
        tracker.check()
    with proxy_to(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        proxy.fault = lambda request: s3_error(403, "AccessDenied")
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", proxy.url)
        for name in ("disk", "s3"):
            monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
            with pytest.raises(InputError, match=r"artifact store .* refuses writes"):
                tracker.check()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(TrackingError, match="MLflow at http"):
        Tracker(str(tmp_path)).check()


def test_mlflows_own_s3_endpoint_is_used_both_ways(register, bucket, tmp_path, monkeypatch):
    store = f"{tmp_path}/store"
    with Tracker(store).client() as client:
        client.create_experiment("vistaray", bucket)
    with proxy_to(os.environ["AWS_ENDPOINT_URL"]) as proxy, proxy_to() as other:
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL", other.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the retries are ours
        proxy.fail_next("drop", s3_error(503, "SlowDown"))
        register(store, b"kept")
        proxy.fail_next("drop")
        assert content_of("models:/toy/1", store) == b"kept" and not other.asked


def backups_in(store):
    return [entry.path for entry in storage.listing(store) if entry.path.endswith(".backup.db")]


def schema_of(path):
    with storage.local(path) as file, closing(sqlite3.connect(file)) as database:
        return database.execute("SELECT version_num FROM alembic_version").fetchone()[0]


@pytest.fixture(scope="module")
def older_database(tmp_path_factory):
    """As an earlier MLflow left it: without the tables that later ones add."""
    from mlflow.store.tracking.dbmodels.initial_models import Base
    from sqlalchemy import create_engine

    file = f"{tmp_path_factory.mktemp('older')}/mlflow.db"
    Base.metadata.create_all(create_engine(sqlite_uri(file)))
    alembic.upgrade(_get_alembic_config(sqlite_uri(file)), "+20")
    return schema_of(file), Path(file).read_bytes()


def test_an_older_database_is_kept_before_mlflow_upgrades_it(older_database, bucket, tmp_path):
    schema, content = older_database
    for store in (str(tmp_path), bucket):
        storage.write_bytes(f"{store}/mlflow.db", content)
        tracker = Tracker(store)
        with tracker.client(write=False) as client:
            client.search_experiments()
        tracker.start("run", {}, {})
        assert schema_of(f"{store}/mlflow.db") != schema
        assert {schema_of(path) for path in backups_in(store)} == {schema}


def test_a_server_that_cannot_start_says_so_and_saves_nothing(bucket, tmp_path):
    storage.write_bytes(f"{bucket}/mlflow.db", b"not a database" * 100)
    words = [bucket, tmp_path / "live", str(free_port()), "--background", tmp_path / "log"]
    done = subprocess.run([*SERVER, *words], capture_output=True, text=True)
    assert done.returncode and re.search("not a database.*did not start", done.stderr, re.DOTALL)
    assert storage.read_bytes(f"{bucket}/mlflow.db") == b"not a database" * 100


def test_a_second_server_on_a_bucket_loses_nothing_of_the_first(bucket, tmp_path):
    databases = {}
    for name in ("head", "laptop"):
        (tmp_path / name).mkdir()
        databases[name] = runpy.run_path(SERVER[1])["Database"](bucket, tmp_path / name)
        databases[name].prepare()

    def change(name, table):
        with closing(sqlite3.connect(databases[name].file)) as live:
            live.execute(f"CREATE TABLE {table} (name)")
        databases[name].save()

    change("head", "first_model")
    change("head", "second_model")
    assert not backups_in(bucket)
    change("laptop", "promotion")
    (backup,) = backups_in(bucket)
    assert b"second_model" in storage.read_bytes(backup)
    assert b"promotion" in storage.read_bytes(f"{bucket}/mlflow.db")


@pytest.mark.slow
def test_the_server_backs_up_and_restarts_and_its_outages_only_postpone_curves(
    older_database, bucket, tmp_path, monkeypatch
):
    schema, content = older_database
    storage.write_bytes(f"{bucket}/mlflow.db", content)
    url = f"http://127.0.0.1:{(port := free_port())}"
    history = [{"epoch": epoch, "train_loss": 1 / epoch} for epoch in (1, 2)]
    with running([*SERVER, bucket, tmp_path, port]) as script, proxy_to(url) as proxy:
        answers(f"{url}/health")
        assert [storage.read_bytes(path) for path in backups_in(bucket)] == [content]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        proxy.fail_next(*["drop"] * 3)
        run = Tracker(bucket).start("run", {}, {})
        proxy.fail_next(*["drop"] * 3)
        run.log_curves(history[:1])
        assert not proxy.waiting

        proxy.fail_next(*["drop"] * 1000)
        run.log_curves(history, patient=True)
        assert len(proxy.waiting) < 1000 and run.epochs_logged == 1
        proxy.mend()

        (server,) = psutil.Process(script.pid).children()
        os.killpg(server.pid, signal.SIGKILL)
        wait_for(lambda: "being started again" in script.log())
        answers(f"{url}/health")
        run.log_curves(history)
        logged = MlflowClient(url).get_metric_history(run.id, "train_loss")
        assert sorted((point.step, point.value) for point in logged) == [(1, 1), (2, 0.5)]
        wait_for(lambda: schema_of(f"{bucket}/mlflow.db") != schema)
