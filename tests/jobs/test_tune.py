import io
import os
import signal
from collections import defaultdict
from inspect import signature
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile

import psutil
import pytest
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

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
from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import resolve_config
from vistaray.pipelines.registry.tracking import Tracker
from vistaray.pipelines.tuning import sweep
from vistaray.pipelines.tuning.children import Children
from vistaray.pipelines.tuning.records import EPOCH, EPOCH_SCORE
from vistaray.pipelines.tuning.search import PresetSparingScheduler
from vistaray.pipelines.tuning.trial import run_trial
from vistaray.pipelines.tuning.watcher import Watcher


def all_cpus_are_free():
    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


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
    wait_for(all_cpus_are_free, 30)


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


def test_a_sweep_ranks_by_a_score_that_only_a_finished_model_has(dman, social, store, monkeypatch):
    judged = {}
    on_trial_result = PresetSparingScheduler.on_trial_result

    def noting(self, controller, trial, result):
        if EPOCH in result:
            judged[trial.config["trial"], result[EPOCH]] = result[EPOCH_SCORE]
        return on_trial_result(self, controller, trial, result)

    monkeypatch.setattr(PresetSparingScheduler, "on_trial_result", noting)
    result = vistaray.tune(
        "dman",
        social,
        link_by="owner",
        set=QUICK_DMAN | {"held_out_links": 0.3},
        metric="link_auc",
        trials=3,
        name="linked",
        storage=store,
    )
    trials = result.trial_results
    for trial in trials:
        curve = client_for(store).get_metric_history(trial["run_id"], "epoch_valid_link_auc")
        assert len(curve) == trial["epochs"] and trial["score"] is not None
        assert [judged[trial["trial"], epoch] for epoch in (1, 2)] == [p.value for p in curve[:2]]
    best = max(trial["score"] for trial in trials if trial["status"] == "finished")
    assert result.metrics["valid"]["link_auc"] == pytest.approx(best)
    assert result.best_config["metric"] == "map"  # which still picks each trial's best epoch
    assert result.resources["sweep"]["device"] == "cpu"
    assert 1 <= result.resources["sweep"]["workers"] <= 3


def test_trials_share_an_actor_and_outlive_its_death(dman, social, store, monkeypatch):
    processes = defaultdict(list)
    on_trial_result = Watcher.on_trial_result

    def killing_once(self, iteration, trials, trial, result):
        on_trial_result(self, iteration, trials, trial, result)
        if not processes:
            os.kill(result["pid"], signal.SIGKILL)
        processes[trial.config["trial"]].append(result["pid"])

    monkeypatch.setattr(Watcher, "on_trial_result", killing_once)
    options = {"set": QUICK_DMAN, "space": {"lr": [3e-3]}, "name": "revived", "storage": store}
    result = vistaray.tune("dman", social, trials=2, max_concurrent=1, **options)
    revived, unbroken = (run.data.metrics for run in children(store, result.run_id))
    assert revived == unbroken and result.trial_results[0]["status"] == "finished"
    assert processes[0][0] != processes[0][-1] == processes[1][0]
    wait_for(lambda: not psutil.pid_exists(processes[1][0]), 30)


def test_an_outage_of_the_store_ends_the_job_and_fails_no_trial(dman, social, store, monkeypatch):
    def work_in_an_outage(proposed, setup):
        with patch("vistaray.pipelines.tuning.trial.work", lambda *_: storage.OutageError("away")):
            run_trial(proposed, setup)

    options = {"set": QUICK_DMAN, "trials": 1, "name": "away", "storage": store}
    with monkeypatch.context() as outage, pytest.raises(storage.OutageError, match="away"):
        outage.setattr(sweep, "run_trial", work_in_an_outage)
        vistaray.tune("dman", social, **options)
    assert vistaray.tune("dman", social, **options).trial_results[0]["status"] == "finished"


def ended_children(store):
    runs = [run for run in runs_of(store) if "outcome" in run.data.tags]
    return {run.info.run_id: run for run in runs if run.info.status != "RUNNING"}


def test_a_killed_sweep_resumes_without_repeating_finished_trials(ray_session, social, tmp_path):
    settings = QUICK_DMAN | {"min_steps": 100}
    store = tmp_path / "mes modèles"
    options = [*as_options(settings), "--trials", 5, "--storage", store]
    with running([*VISTARAY, "tune", "dman", social, *options]):
        wait_for(lambda: list(store.glob("runs/*/tune.zip")))
        wait_for(lambda: len(ended_children(store)) >= 2)
    before = ended_children(store)
    result = vistaray.tune("dman", social, set=settings, trials=5, storage=store)
    assert len(before) < result.trials == 5
    rows = {row["run_id"]: row for row in result.trial_results}
    after = ended_children(store)
    assert rows.keys() == after.keys()
    for run_id, run in before.items():
        assert run.data.tags["mlflow.parentRunId"] == result.run_id
        assert run.data.params == {key: str(value) for key, value in rows[run_id]["config"].items()}
        assert after[run_id].info.end_time == run.info.end_time


def test_an_interrupted_sweep_on_s3_goes_on_to_more_trials(
    ray_session, social, bucket, monkeypatch
):
    store = f"{bucket}/mes modèles 100%"
    options = {"set": QUICK_DMAN | {"epochs": 4}, "space": {"lr": [1e-9]}, "storage": store}
    logged = []
    log_epochs = Children.log_epochs

    def interrupting(self, trial):
        log_epochs(self, trial)
        logged.append(trial)
        if trial.number == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as faults, pytest.raises(KeyboardInterrupt):
        faults.setattr(Children, "log_epochs", interrupting)
        faults.setattr(Children, "close", lambda self, trial: None)  # as if MLflow were away
        vistaray.tune("dman", social, trials=2, max_concurrent=1, **options)
    wait_for(all_cpus_are_free, 30)

    [path] = [entry.path for entry in storage.listing(store) if entry.path.endswith("tune.zip")]
    whole = storage.read_bytes(path)
    storage.write_bytes(path, with_torn_state(whole))
    with pytest.raises(VistarayError, match="--fresh"):
        vistaray.tune("dman", social, trials=3, **options)
    storage.write_bytes(path, whole)

    result = vistaray.tune("dman", social, trials=3, **options)
    # The trials that learn nothing are judged against the preset, which ran before the break.
    assert [row["status"] for row in result.trial_results] == ["finished", "stopped", "stopped"]
    assert result.trial_results[0]["start_seconds"] == logged[0].start_seconds
    assert result.resources["sweep"]["workers"] == 2  # no longer one at a time
    with Tracker(store).client(write=False) as client:
        experiment = client.get_run(result.run_id).info.experiment_id
        runs = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{result.run_id}'")
    assert sorted(run.info.status for run in runs) == ["FINISHED", "KILLED", "KILLED"]
    assert not storage.listing(f"{store}/runs")


def with_torn_state(archive):
    torn = io.BytesIO()
    with ZipFile(io.BytesIO(archive)) as source, ZipFile(torn, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name)[: 99 if "experiment_state" in name else None])
    return torn.getvalue()


def test_tunes_own_restore_falls_short(ray_session, tmp_path):
    """The reasons for `tuning/experiment.py`. What Ray has mended can be deleted there."""

    def trainable(config):
        tune.report({"score": 1.0, "done": True})

    class Remembering(ASHAScheduler):
        def on_trial_add(self, controller, trial):
            super().on_trial_add(controller, trial)
            (tmp_path / "rungs").write_text(self.debug_string())

    scheduler = Remembering(metric="score", mode="max", max_t=2)
    first = tune.Tuner(
        trainable,
        tune_config=tune.TuneConfig(scheduler=scheduler),
        run_config=tune.RunConfig("plain", str(tmp_path), verbose=0),
    ).fit()
    folder = tmp_path / "plain"
    assert not {"num_samples", "tune_config"} & set(signature(tune.Tuner.restore).parameters)
    tune.Tuner.restore(str(folder), trainable).fit()
    assert "Iter 1.000: 1.0" in scheduler.debug_string()
    assert "Iter 1.000: None" in (tmp_path / "rungs").read_text()  # ASHA has forgotten the score

    for state in folder.glob("experiment_state-*.json"):
        state.write_text(state.read_text()[:99])  # as after a kill in the middle of saving
    again = tune.Tuner.restore(str(folder), trainable).fit()
    assert again[0].metrics["trial_id"] != first[0].metrics["trial_id"]  # run again, with no error
