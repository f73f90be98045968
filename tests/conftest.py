"""A real S3 server and small synthetic tables, shared by all the tests."""

import os
import sys
import tarfile
import uuid

import boto3
import pytest
from hypothesis import settings

from tests.released.archive import ARCHIVE
from tests.support import free_port, running, wait_for, write_rows
from vistaray.pipelines.inputs import synthetic
from vistaray.pipelines.runtime.process import SWITCHES

for name in [*os.environ]:
    if name.startswith(("MLFLOW_", "RAY_ADDRESS", "AWS_PROFILE", "AWS_ENDPOINT")):
        del os.environ[name]
os.environ |= SWITCHES | {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-that-must-not-leak",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": os.environ.get("VISTARAY_TEST_S3") or f"http://127.0.0.1:{free_port()}",
}
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def s3_server():
    """The server that VISTARAY_TEST_S3 names, or else moto's."""
    if os.environ.get("VISTARAY_TEST_S3"):
        yield
        return
    port = os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]):
        yield


@pytest.fixture
def bucket(s3_server):
    """An empty place on S3."""
    client = boto3.client("s3")
    wait_for(
        lambda: client.list_buckets()["Buckets"] or client.create_bucket(Bucket="tests"),
        ignoring=Exception,
    )
    return f"s3://tests/{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return str(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    """421 rows: neither its training rows nor its test rows divide by two."""
    return synthetic.reviews(tmp_path_factory.mktemp("reviews"), 421)


@pytest.fixture(scope="session")
def social(tmp_path_factory):
    return synthetic.social_photos(tmp_path_factory.mktemp("social"), 183)


@pytest.fixture
def table(tmp_path):
    return lambda rows, name="table.jsonl": write_rows(tmp_path / name, rows)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder holds what 0.1.0 stored."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    monkeypatch.chdir(tmp_path / "released")
