"""What 0.1.0 stored, opened by today's code in another folder. See `tests/released/write.py`."""

import json
from pathlib import Path

import numpy as np
import pytest

import vistaray
from tests.released.archive import NAMES, model_of, unfinished_run
from vistaray.jobs.options import request_of
from vistaray.models.devices import CPU
from vistaray.models.ranks import Ranks
from vistaray.pipelines.registry.models import load_bundle
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch
from vistaray.pipelines.training.loop import Loop

pytestmark = pytest.mark.usefixtures("released")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("name", NAMES)
def test_a_model_answers_as_it_did(name):
    vistaray.predict(model_of(name), f"{name.partition('-')[0]}.jsonl", output="today.jsonl")
    answers = zip(read_lines("today.jsonl"), read_lines(f"answers/{name}.jsonl"), strict=True)
    for today, then in answers:
        for column, value in then.items():
            assert today[column] == pytest.approx(value, abs=1e-3), column


def test_an_index_finds_what_it_did():
    then = json.loads(Path("answers/search.json").read_text())
    today = {
        "tag": vistaray.search("index", tag="sky").results,
        "photo": vistaray.search("index", photo="features/regions-3.npy").results,
    }
    for query, hits in then.items():
        scores = {hit["id"]: hit["score"] for hit in today[query]}
        assert scores == pytest.approx({hit["id"]: hit["score"] for hit in hits}, abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_its_features_are_used_and_a_checkpoint_trains_on(name, tmp_path):
    model = name.partition("-")[0]
    options = json.loads(Path("runs.json").read_text())[name]
    request = request_of(model, f"{model}.jsonl", options)
    shards = sorted(Path("vistaray-data/features").glob("v1/*-*/*.arrow"))
    prepared = request.recipe.prepare(
        request, request.read(in_table_order=True), Cluster(), Stopwatch()
    )
    assert prepared.report["photos"]["cached"] == 40
    assert sorted(Path("vistaray-data/features").glob("v1/*-*/*.arrow")) == shards

    config = load_bundle(model_of(name), "vistaray-data").config
    features = {key: chosen.staged(str(tmp_path)) for key, chosen in prepared.features.items()}
    task = request.recipe.task(config, prepared.data, features, CPU, Ranks())
    loop = Loop(task, f"{unfinished_run(name)}/train", lambda progress: None)
    (first_epoch,) = loop.state.history
    state = loop.run()
    assert state.finished and len(state.history) == 3 and state.history[0] == first_epoch
    assert np.isfinite(state.history[-1]["train_loss"])
