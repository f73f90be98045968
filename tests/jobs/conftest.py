"""Real Ray and MLflow, and two small trained models."""

import pytest

import vistaray
from tests.support import LIGHT
from vistaray.pipelines.runtime.cluster import Cluster


@pytest.fixture(scope="session")
def ray_session():
    with Cluster() as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="session")
def vistanet(ray_session, reviews, store):
    return vistaray.train("vistanet", reviews, set=LIGHT | {"heads": 2}, storage=store)


@pytest.fixture(scope="session")
def dman(ray_session, social, store):
    return vistaray.train(
        "dman", social, link_by="owner", set=LIGHT | {"min_steps": 100}, storage=store
    )
