"""VistaNet's settings and checkpoints as 0.1.0 wrote them. `test_released.py` opens its models."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from tests.released.archive import model_of, unfinished_run
from vistaray.jobs.options import request_of
from vistaray.models.devices import CPU
from vistaray.models.ranks import Ranks
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.pipelines.recipes.vistanet.recipe import RECIPE
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch
from vistaray.pipelines.training.loop import Loop

pytestmark = pytest.mark.usefixtures("released")

# Each epoch's training loss when 0.1.0 itself resumed these checkpoints with RESUMED_WITH. Dropout
# is off, as it draws its masks in another order today. The high rate makes the optimiser's state
# matter.
RESUMED_WITH = {"dropout": 0.0, "lr": 0.05}
RELEASED_LOSSES = {
    "vistanet-default": [1.622918, 1.437956, 1.090237],
    "vistanet-paper": [1.411918, 1.238625, 1.177487],
}


def released_config(name, preset="default"):
    options = {"config": model_of(name).parent / "config.yaml", "preset": preset}
    return request_of("vistanet", "vistanet.jsonl", options).config


@pytest.mark.parametrize("name", RELEASED_LOSSES)
def test_a_checkpoint_trains_on_as_it_would_have(name, tmp_path):
    options = json.loads(Path("runs.json").read_text())[name]
    request = request_of("vistanet", "vistanet.jsonl", options)
    prepared = RECIPE.prepare(request, request.read(in_table_order=True), Cluster(), Stopwatch())
    features = {key: chosen.staged(str(tmp_path)) for key, chosen in prepared.features.items()}
    config = replace(released_config(name), **RESUMED_WITH)
    task = RECIPE.task(config, prepared.data, features, CPU, Ranks())
    history = Loop(task, f"{unfinished_run(name)}/train").run().history
    losses = [epoch["train_loss"] for epoch in history]
    assert losses == pytest.approx(RELEASED_LOSSES[name], abs=1e-3)


@pytest.mark.parametrize(("own", "other"), [("paper", "default"), ("default", "paper")])
def test_a_config_file_means_what_it_did_under_any_preset(own, other):
    name = f"vistanet-{own}"
    options = json.loads(Path("runs.json").read_text())[name]
    today = request_of("vistanet", "vistanet.jsonl", options).config
    assert released_config(name, other) == replace(today, ordinal=own == "default")


def test_only_a_whole_file_of_that_release_is_upgraded():
    for settings in ({"reader": "words"}, asdict(VistaNetConfig(reader="words", mean_photo="m"))):
        assert RECIPE.upgraded_settings(settings) == settings
