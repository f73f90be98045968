"""tune, compare and promote."""

from pathlib import Path

import pytest
import ray

import vistaray
from tests.support import QUICK_DMAN, QUICK_VISTANET, client_for, read_rows, wait_for
from vistaray import InputError
from vistaray.pipelines.inputs.settings import resolve_config


def children(store, run_id):
    client = client_for(store)
    return client.search_runs(
        [client.get_run(run_id).info.experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'"
    )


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
        resolve_config("dman", "paper", result.config_path).lr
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


@pytest.mark.parametrize("model", ["vistanet", "dman"])
def test_compare_prints_the_papers_table(model, ray_session, reviews, social, store):
    if model == "vistanet":
        rows = [
            row | {"group": ["Leeds", "York"][n % 2]}
            for n, row in enumerate(read_rows(reviews)[:140])
        ]
        result = vistaray.compare(
            model, rows, set=QUICK_VISTANET | {"epochs": 1}, seeds=2, name="compared", storage=store
        )
        assert (
            result.markdown.startswith("| Variant | Leeds | York | accuracy | macro_f1 |")
            and len(result.variants) == 10
        )
        assert result.variants["BiGRU"]["loss"]["std"] > 0
        # All differ, except that the average of one photo is also its maximum.
        assert len({scores["loss"]["mean"] for scores in result.variants.values()}) == 8
    else:
        result = vistaray.compare(
            model, social, link_by="owner", set=QUICK_DMAN, seeds=1, name="compared", storage=store
        )
        maps = {name: scores["map"]["mean"] for name, scores in result.variants.items()}
        assert maps.keys() > {"CCA", "Triplet", "Triplet+Text", "DMAN", "Control: no links"}
        assert maps["Control: plain classifier"] > 0.9 > maps["Control: shuffled photos"] + 0.2
        assert "micro_recall" in result.markdown and "p_at_50_distance" in result.markdown
    assert len(children(store, result.run_id)) == len(result.variants) * result.seeds
    assert not client_for(store).search_registered_models("name = 'compared'")


def test_promotion_needs_a_win_on_unseen_rows_and_can_be_undone(ray_session, social, store):
    for lr in (1e-7, 1e-2):
        vistaray.train("dman", social, set=QUICK_DMAN | {"lr": lr}, name="contest", storage=store)

    def aliases():
        return {
            alias: int(number)
            for alias, number in client_for(store).get_registered_model("contest").aliases.items()
        }

    assert aliases() == {"champion": 1, "challenger": 2}
    renamed = [
        row | {"id": f"new-{row['id']}", "split": "test"} for row in read_rows(social, "train")
    ]
    with pytest.raises(InputError, match="was used to train"):
        vistaray.promote("models:/contest/2", on=renamed, storage=store)
    won = vistaray.promote("models:/contest@challenger", on=social, storage=store)
    assert won.promoted and won.rows == 27 and aliases() == {"champion": 2, "previous": 1}
    assert (
        not vistaray.promote("models:/contest/1", on=social, storage=store).promoted
        and aliases()["champion"] == 2
    )
    vistaray.promote("models:/contest@previous", storage=store)
    assert aliases() == {"champion": 1, "previous": 2}
