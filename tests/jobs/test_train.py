import json
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vistaray
from tests.support import LIGHT, QUICK_DMAN, QUICK_VISTANET, client_for, read_rows, weights_of
from vistaray import InputError, VistarayError
from vistaray.pipelines.inputs import synthetic

pytestmark = pytest.mark.usefixtures("ray_session")


def test_the_defaults_learn_what_text_alone_cannot(vistanet, dman):
    assert vistanet.metrics["test"]["accuracy"] > 0.85 and vistanet.baseline["accuracy"] < 0.65
    assert vistanet.rows == {"train": 300, "valid": 60, "test": 61}
    assert dman.metrics["test"]["map"] > 0.9 and dman.baseline["map"] < 0.65
    assert "baseline" in repr(vistanet) and "<table>" in vistanet._repr_html_()


def test_the_run_and_the_version_hold_the_record(vistanet, store):
    client = client_for(store)
    run, version = (
        client.get_run(vistanet.run_id),
        client.get_model_version_by_alias("vistanet-reviews", "champion"),
    )
    assert run.info.status == "FINISHED" and run.data.params["heads"] == "2"
    assert (
        run.data.metrics["test_accuracy"]
        == vistanet.metrics["test"]["accuracy"]
        == float(version.tags["test_accuracy"])
    )
    assert [point.step for point in client.get_metric_history(run.info.run_id, "train_loss")] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    assert version.tags["data_fingerprint"] == run.data.tags["data_fingerprint"]
    assert (
        version.tags["code_version"].startswith(vistaray.__version__)
        and json.loads(version.tags["config"])["heads"] == 2
    )
    logged = Path(run.info.artifact_uri)
    assert {"confusion_matrix.png", "precision_per_label.png", "explanations.html"} <= {
        path.name for path in logged.iterdir()
    }
    assert yaml.safe_load((logged / "config.yaml").read_text())["heads"] == 2
    assert not [*logged.rglob("*.pkl"), *logged.rglob("*.pt")]


@pytest.mark.parametrize("model", ["vistanet", "dman"])
def test_two_workers_match_one_on_rows_that_do_not_divide(model, reviews, social, store):
    """Each epoch's last batch has one row, fewer than there are workers."""
    table, options = (
        reviews,
        {"preset": "paper", "set": QUICK_VISTANET | {"dropout": 0, "batch_size": 23}},
    )
    if model == "dman":
        table, options = (
            social,
            {
                "link_by": "owner",
                "set": QUICK_DMAN | {"dropout": 0, "batch_size": 43, "optimizer": "sgd"},
            },
        )
    one, two = (
        vistaray.train(model, table, workers=n, name=f"parity-{model}", storage=store, **options)
        for n in (1, 2)
    )
    for split in ("valid", "test"):
        assert two.metrics[split] == pytest.approx(one.metrics[split], abs=1e-3)
    for name, weights in (found := weights_of(one.model_uri, store)).items():
        np.testing.assert_allclose(
            weights_of(two.model_uri, store)[name], weights, atol=2e-4, rtol=1e-3, err_msg=name
        )
    assert len(found) > 10 and (one.alias, two.alias) == ("champion", "challenger")
    assert vistaray.evaluate(two.model_uri, table, storage=store).metrics.items() >= {
        ("macro_f1", two.metrics["test"]["macro_f1"])
    }


def test_the_paper_preset_beats_itself_with_shuffled_photos(store, tmp_path):
    """Learning its words from nothing, it needs more rows and steps than the default does."""
    reviews, settings = synthetic.reviews(tmp_path, 1401), LIGHT | {"lr": 0.003, "epochs": 35}
    real, shuffled = (
        vistaray.train(
            "vistanet",
            reviews,
            preset="paper",
            set=settings | {"shuffle_photos": shuffle},
            name="paper",
            storage=store,
        )
        for shuffle in (False, True)
    )
    assert real.metrics["test"]["accuracy"] > 0.85 and shuffled.metrics["test"]["accuracy"] < 0.68


def test_chinese_without_spaces_is_learned_from_a_messy_table(store, capsys):
    rng, rows = random.Random(0), []
    for number in range(200):
        label = rng.choice(["good", "bad"])
        verdict = rng.choice(
            ["馄饨鲜嫩", "饺馅浓郁"] if label == "good" else ["馄饨腥臊", "饺馅馊腻"]
        )  # unknown to the encoder
        rows.append(
            {
                "text": f"第{number}次来。{verdict}！",
                "label": rng.choice([label, label.title()]),
                "group": "上海" if number % 2 else "a/b",
            }
        )
    rows += [{"text": "", "label": "good"}, {"text": "no label"}]
    result = vistaray.train("vistanet", rows, set={"heads": 1, "min_steps": 120}, storage=store)
    assert result.metrics["test"]["accuracy"] == result.metrics["test"]["accuracy/上海"] == 1
    assert (
        sum(result.rows.values()) == 201
        and "without a label, such as row 202" in capsys.readouterr().err
    )


def test_the_large_preset_tunes_its_encoder(reviews, store, table):
    settings = QUICK_VISTANET | {
        "text_encoders": "sentence-transformers/all-MiniLM-L6-v2",
        "epochs": 2,
        "min_steps": 0,
        "heads": 1,
    }
    small = table(read_rows(reviews)[:42])
    result = vistaray.train(
        "vistanet", small, preset="large", set=settings, name="large", storage=store
    )
    from vistaray.models.encoders.text import download_text_encoder

    name, before = (
        "encoder.layer.5.output.dense.weight",
        download_text_encoder(settings["text_encoders"], 8).weights,
    )
    assert (
        0
        < abs(
            weights_of(result.model_uri, store)[f"reader.transformer.{name}"] - before[name]
        ).max()
        < 1e-3
    )
    assert vistaray.evaluate(result.model_uri, small, storage=store).metrics == pytest.approx(
        result.metrics["test"], abs=1e-4
    )


def test_ready_made_features_train_with_their_mean_and_glove_into_an_s3_store(
    tmp_path, table, bucket
):
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "features/ab").mkdir(parents=True)
    np.save(tmp_path / "features/mean.npy", mean := rng.normal(size=9).astype(np.float16))
    for number in range(30):
        np.save(tmp_path / f"features/ab/{number}.npy", rng.normal(size=9))
        rows.append(
            {
                "text": f"nice {number}. ok.",
                "label": number % 2,
                "photos": [f"features/ab/{number}.npy"],
            }
        )
    (tmp_path / "glove.txt").write_text("nice 1 2 3\n")
    result = vistaray.train(
        "vistanet",
        table(rows),
        preset="paper",
        set={"epochs": 1, "glove": tmp_path / "glove.txt"},
        storage=bucket,
    )
    network = vistaray.load("models:/vistanet-table@champion", storage=bucket)._predictor.network
    assert network.reader.words.embedding_dim == 3 and (network.mean_photo.numpy() == mean).all()
    scored = vistaray.evaluate(f"runs:/{result.run_id}/model", table(rows), storage=bucket)
    assert (scored.rows, scored.left_out) == (result.rows["test"], 30 - result.rows["test"])


def test_a_loss_that_is_not_finite_stops_the_run_with_its_cause(dman, social, store):
    with pytest.raises(VistarayError, match="learning rate"):
        vistaray.train(
            "dman", social, set=QUICK_DMAN | {"lr": 1e30}, name="diverged", storage=store
        )
    client = client_for(store)
    (run,) = client.search_runs(
        [client.get_experiment_by_name("vistaray").experiment_id], "run_name = 'diverged'"
    )
    assert run.info.status == "FAILED"


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        ("vistanet", [{"text": str(n), "label": "a"} for n in range(9)], "two classes"),
        ("vistanet", [{"text": "same", "label": n} for n in range(9)], "too few different rows"),
        (
            "dman",
            [{"photo": f"{n}.jpg", "tags": []} for n in range(9)],
            "No training row has a tag",
        ),
        (
            "dman",
            [{"photo": f"{n}.jpg", "tags": ["a"]} for n in range(9)],
            "9 of 9 photos could not be read",
        ),
    ],
)
def test_a_table_that_cannot_train_says_why(model, rows, message, store):
    with pytest.raises(InputError, match=message):
        vistaray.train(model, rows, set=QUICK_DMAN if model == "dman" else {}, storage=store)


def test_a_dry_run_reports_leaks_and_bad_photos(reviews, table, tmp_path):
    rows = read_rows(reviews)[:28]
    rows[0] |= {"text": rows[2]["text"].upper(), "label": "new"}
    rows[1]["photos"] = ["gone.jpg", __file__]
    report = vistaray.train("vistanet", table(rows), dry_run=True, storage=tmp_path / "store")
    assert report.rows == {"train": 20, "valid": 4, "test": 4} and report.leaks == {
        "valid": 0,
        "test": 1,
    }
    assert report.photos == {"reachable": 27, "unreadable": 2} and report.classes["new"] == 1
    assert not (tmp_path / "store/mlflow.db").exists()


@pytest.mark.parametrize("model", ["vistanet", "dman"])
@given(order=st.randoms(use_true_random=False))
@settings(max_examples=2, suppress_health_check=list(HealthCheck))
def test_the_order_of_rows_and_links_changes_nothing(model, order, reviews, social, store):
    """Without a split column, and with an order that sorts the rows by their labels."""
    rows = read_rows(reviews if model == "vistanet" else social)[:120]
    rows = [{key: cell for key, cell in row.items() if key != "split"} for row in rows]
    links = [(one["id"], other["id"]) for one, other in zip(rows, rows[7:], strict=False)]

    def train():
        options = {"preset": "paper", "set": QUICK_VISTANET | {"calibrate": True}}
        if model == "dman":
            table = [{"source": one, "target": other} for one, other in links]
            options = {"links": table, "set": QUICK_DMAN}
        return vistaray.train(model, rows, name=f"order-{model}", storage=store, **options)

    first = train()
    order.shuffle(rows)
    rows.sort(key=lambda row: str(row.get("label") or row["labels"]))
    links = [pair[::-1] for pair in order.sample(links, len(links))]
    second = train()
    assert first.metrics == second.metrics
    np.testing.assert_equal(weights_of(first.model_uri, store), weights_of(second.model_uri, store))


def test_the_demo_trains_both_models_and_shows_them(tmp_path):
    shown = vistaray.demo(storage=tmp_path)
    assert shown.vistanet.metrics["test"]["accuracy"] > 0.85
    assert all("pizza" in dishes for dishes in shown.shown) and len(shown.shown) == 5
    assert all("<article" in Path(page).read_text() for page in shown.pages)
    assert "Try next" in repr(shown) and json.dumps(shown.to_dict())
