"""Carrying on under another version of the code."""

import json
from pathlib import Path

import pytest

import vistaray
from tests.released.archive import run_id, unfinished_run
from tests.support import client_for

pytestmark = pytest.mark.usefixtures("ray_session", "released")


def train(name, **more):
    model = name.partition("-")[0]
    options = json.loads(Path("runs.json").read_text())[name] | more
    return vistaray.train(model, f"{model}.jsonl", name=f"{name}-unfinished", **options)


def version_tags(result):
    name, number = result.model_uri.split("/")[1:]
    return client_for(Path("vistaray-data").absolute()).get_model_version(name, number).tags


@pytest.mark.parametrize("name", ["vistanet-default", "dman-paper"])
def test_a_run_that_0_1_0_began_goes_on_and_records_both_versions(name, capsys):
    begun, folder = run_id(f"{name}-unfinished"), unfinished_run(name)
    result = train(name)
    assert result.run_id == begun and not folder.exists()
    then, today = version_tags(result)["code_version"].split(", then ")
    assert then.startswith("0.1.0+") and today.startswith(f"{vistaray.__version__}+")
    assert "was begun by vistaray 0.1.0" in capsys.readouterr().err


def test_fresh_and_other_settings_start_over(capsys):
    begun = run_id("dman-default-unfinished")
    options = json.loads(Path("runs.json").read_text())["dman-default"]
    for result in (
        train("dman-default", fresh=True),
        train("dman-default", set=options["set"] | {"lr": 0.01}),
    ):
        assert result.run_id != begun and "then" not in version_tags(result)["code_version"]
    assert "Resuming" not in capsys.readouterr().err
