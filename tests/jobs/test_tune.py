import json
from pathlib import Path

import pytest
import ray

import vistaray
from tests.support import (
    QUICK_DMAN,
    QUICK_VISTANET,
    VISTARAY,
    as_options,
    children,
    client_for,
    running,
    runs_of,
    wait_for,
)
from vistaray import InputError
from vistaray.models.dman.config import DmanConfig
from vistaray.pipelines.inputs.settings import resolve_config


def test_a_sweep_survives_failures_and_registers_only_its_winner(dman, social, store):
    space = {"lr": [1e-6, 1e-2, 1e30], "margin": {"low": 0.4, "high": 0.6}}
    result = vistaray.tune(
        "dman",
        social,
        set=QUICK_DMAN | {"epochs": 5},
        space=space,
        trials=8,
        max_concurrent=1,
        name="swept",
        storage=store,
    )
    trials = result.trial_results
    assert result.trials == 8 and trials[0]["config"] == {"lr": 3e-3, "margin": 0.3}
    assert {trial["status"] for trial in trials} == {"finished", "stopped", "failed"}
    assert result.metrics["valid"]["map"] == max(
        trial["score"] for trial in trials if trial["status"] == "finished"
    )
    assert (
        resolve_config(DmanConfig, "paper", result.config_path).lr
        == result.best_config["lr"]
        == trials[result.best_trial]["config"]["lr"]
    )

    runs, client = children(store, result.run_id), client_for(store)
    assert len(runs) == 8 and not [
        name for run in runs for name in run.data.metrics if "test" in name
    ]
    assert (
        "RUNNING" not in {run.info.status for run in runs}
        and len(client.search_model_versions("name = 'swept'")) == 1
    )
    logged = Path(client.get_run(result.run_id).info.artifact_uri)
    assert (
        len((logged / "trials.csv").read_text().splitlines()) == 9
        and (logged / "importance.png").exists()
    )


def test_a_stopped_two_worker_trial_frees_its_cpus(dman, social, store):
    settings = QUICK_DMAN | {"epochs": 8, "min_steps": 300}
    result = vistaray.tune(
        "dman",
        social,
        set=settings,
        space={"lr": [1e-9]},
        trials=2,
        workers=2,
        name="wide",
        storage=store,
    )
    assert [trial["status"] for trial in result.trial_results] == ["finished", "stopped"]
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


def test_a_time_budget_ends_the_search_with_a_model(vistanet, reviews, store):
    result = vistaray.tune(
        "vistanet",
        reviews,
        preset="paper",
        set=QUICK_VISTANET,
        trials=500,
        time_budget="6s",
        name="budget",
        storage=store,
    )
    assert 0 < result.trials < 500 and result.model_uri == "models:/budget/1"
    assert result.trial_results[0]["config"].keys() == {"lr", "dropout"}  # --set fixed the sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"marginn": [1]}}, "'margin'"),
        ({"space": {"backbone": ["a"]}}, "share their data"),
        ({"space": {"lr": 3}}, "list of choices"),
        ({"metric": "test_map"}, "--metric"),
        ({"time_budget": "soon"}, "45m"),
    ],
)
def test_a_wrong_sweep_is_refused_first(options, message):
    with pytest.raises(InputError, match=message):
        vistaray.tune("dman", "not even read", **options)


def test_a_killed_sweep_resumes_without_repeating_finished_trials(ray_session, social, tmp_path):
    settings = QUICK_DMAN | {"min_steps": 100}

    def ended():
        trials = [
            trial
            for path in tmp_path.glob("runs/*/trials.json")
            for trial in json.loads(path.read_text())
        ]
        return [trial for trial in trials if trial["status"] != "running"]

    with running(
        [
            *VISTARAY,
            "tune",
            "dman",
            social,
            *as_options(settings),
            "--trials",
            5,
            "--storage",
            tmp_path,
        ]
    ):
        wait_for(lambda: len(ended()) >= 2)
    before = ended()
    finished_at = {run.info.run_id: run.info.end_time for run in runs_of(tmp_path)}
    result = vistaray.tune("dman", social, set=settings, trials=5, storage=tmp_path)
    assert len(before) < result.trials == 5 and result.run_id in finished_at
    for trial in before:
        assert result.trial_results[trial["number"]]["config"] == trial["settings"]
        assert (
            client_for(tmp_path).get_run(trial["run_id"]).info.end_time
            == finished_at[trial["run_id"]]
        )
