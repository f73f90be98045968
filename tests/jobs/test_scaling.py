"""`ray job submit` over S3, to a cluster that has no worker until its autoscaler starts one."""

import os

import pytest

from tests.jobs.clusters import scaling_cluster
from tests.support import QUICK_DMAN, ROOT, as_options
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import synthetic

PHOTOS = 600  # three chunks for a GPU, and ten for CPUs


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return synthetic.social_photos(tmp_path_factory.mktemp("scaling"), PHOTOS).parent


@pytest.fixture
def job(bucket, photos):
    storage.copy_folder(str(photos), f"{bucket}/data")
    return "dman", f"{bucket}/data/photos.jsonl", "--storage", f"{bucket}/our störe"


def test_train_starts_gpu_and_cpu_nodes_together_and_uses_the_card(job, tmp_path):
    kinds = {"gpu": ({"CPU": 1, "GPU": 1}, 1), "decode": ({"CPU": 2}, 1)}
    path = [ROOT / "tests/pretend_cuda/site", ROOT]
    with scaling_cluster(
        tmp_path / "home", kinds, PYTHONPATH=os.pathsep.join(map(str, path))
    ) as cluster:
        assert cluster.workers() == []
        result = cluster.submit("train", *job, *as_options(QUICK_DMAN | {"epochs": 2}))
        assert cluster.workers() == [(1, 1), (2, 0)]
    assert "Asking the autoscaler for 3 CPU(s) and 1 GPU(s)" in result["log"]
    assert result["photos"]["encoded"] == PHOTOS and result["metrics"]["test"]["map"] > 0.9
    used = result["resources"]
    assert used.keys() == result["seconds"].keys() - {"total"}
    assert used["extract"]["device"] == used["train"]["device"] != "cpu"


def test_tune_spreads_over_the_nodes_that_options_promise(job, tmp_path):
    """As under KubeRay, where nothing on the head says what can start. The GPU is only a number."""
    kinds = {"gpu": ({"CPU": 1, "GPU": 1}, 1), "cpu": ({"CPU": 1}, 2)}
    words = [*job, *as_options(QUICK_DMAN | {"epochs": 2, "min_steps": 300})]
    with scaling_cluster(tmp_path / "home", kinds, says_what_can_start=False) as cluster:
        assert "--cluster-cpus" in cluster.submit("tune", *words, status=1)["error"]
        assert cluster.workers() == []

        result = cluster.submit("tune", *words, "--trials", 4, "--cluster-cpus", 2)
        assert cluster.workers() == [(1, 0), (1, 0)]
        two_nodes = {"workers": 2, "device": "cpu", "nodes": 2}
        assert result["resources"]["extract"] == result["resources"]["sweep"] == two_nodes
        assert result["trials"] == 4 and result["metrics"]["test"]["map"] > 0.9

        failed = cluster.submit("train", *words, "--gpus-per-worker", 1, status=1)
        assert cluster.workers() == [(1, 0), (1, 0), (1, 1)]
        assert "GPU" in failed["error"] and "Ray's logs are in" in failed["log"]
