import csv
import json
import logging
import os
import shutil
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray

import vistaray
from tests.support import QUICK_VISTANET, client_for, command, folder_of, numbers, read_rows
from vistaray import InputError
from vistaray.pipelines.inference import distributed, stream


@pytest.mark.parametrize(
    ("model", "data", "key"),
    [("vistanet", "reviews", "probabilities"), ("dman", "social", "labels")],
)
def test_a_model_stands_alone_and_gives_what_training_scored(
    model, data, key, request, store, tmp_path
):
    """In a new process, offline, with no Ray and no installed vistaray, beside a models.py."""
    trained, rows = request.getfixturevalue(model), read_rows(request.getfixturevalue(data), "test")
    shutil.copytree(folder_of(trained.model_uri, store), tmp_path / "model")
    (tmp_path / "models.py").write_text("raise SystemExit('the wrong models')")
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    script = """
import base64, json, pathlib, sys
sys.modules["ray"] = None
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in str(finder).lower()]
import mlflow, pandas
frame = pandas.DataFrame(json.load(open("rows.json")))
encode = lambda path: base64.b64encode(pathlib.Path(path).read_bytes()).decode()
if "photo" in frame: frame["photo"] = frame["photo"].map(encode)
else: frame["photos"] = frame["photos"].map(lambda paths: [*map(encode, paths)])
print(json.dumps(mlflow.pyfunc.load_model("model").predict(frame).to_dict("records")))
assert "/model/code/" in sys.modules["vistaray"].__file__
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    scored = pd.read_parquet(
        f"{client_for(store).get_run(trained.run_id).info.artifact_uri}/test_predictions.parquet"
    )
    loaded = json.loads(done.stdout)
    ids = [row["id"] for row in rows]
    assert [row["id"] for row in loaded] == ids and sorted(scored["id"]) == sorted(ids)
    scored = scored.set_index("id").loc[ids]  # training sorts its rows
    np.testing.assert_allclose(
        numbers(loaded, key), numbers(scored.to_dict("records"), key), atol=2e-4
    )
    scores = vistaray.evaluate(tmp_path / "model", request.getfixturevalue(data)).metrics
    assert scores == pytest.approx(
        {name: trained.metrics["test"][name] for name in scores}, abs=1e-3
    )


def test_the_command_python_and_ray_data_give_the_same_rows(
    vistanet, reviews, store, table, tmp_path, monkeypatch
):
    rows = read_rows(reviews)[:40]
    rows[3]["photos"], rows[4]["photos"], rows[5]["text"], rows[6]["id"] = (
        ["/gone.jpg"],
        [],
        "",
        "r0",
    )
    del rows[7]["id"]
    done = command(
        "predict",
        vistanet.model_uri,
        table(rows),
        "--output",
        tmp_path / "out.jsonl",
        "--storage",
        store,
        "--json",
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert (
        json.loads(done.stdout)["rows"] == 40
        and " ray\n" not in done.stderr
        and " torch\n" in done.stderr
    )
    written = read_rows(tmp_path / "out.jsonl")
    assert [row["id"] for row in written] == [row.get("id", "7") for row in rows]
    assert [row["note"] for row in written if row["note"]] == [
        "Could not read /gone.jpg: not found"
    ]

    model, frame = (
        vistaray.load(vistanet.model_uri, storage=store),
        pd.DataFrame(rows, index=range(100, 140)),
    )
    assert [*model.predict(frame).index] == [*frame.index]
    results = [
        model.predict(frame),
        model.predict(pa.Table.from_pylist(rows)),
        pd.concat(model.predict([row]) for row in rows),
    ]
    monkeypatch.setattr(stream, "RAY_ABOVE_ROWS", 10)
    monkeypatch.setattr(distributed, "BLOCK_ROWS", 3)
    resources = vistaray.predict(
        vistanet.model_uri,
        table(rows),
        output=tmp_path / "out.parquet",
        storage=store,
        cluster_cpus=1,
        gpus_per_worker=0,
    ).resources
    assert resources["predict"] == {"workers": 1, "device": "cpu", "nodes": 1}
    on_ray = pd.read_parquet(tmp_path / "out.parquet")
    assert [*on_ray["id"]] == [row["id"] for row in written]
    for result in (*results, on_ray):
        np.testing.assert_allclose(
            numbers(result.to_dict("records"), "probabilities"),
            numbers(written, "probabilities"),
            atol=2e-4,
        )


def test_evaluate_gives_the_test_scores_of_a_table_that_training_split(
    ray_session, reviews, store, table
):
    """Its reviews share photos in pairs, and its columns have other names."""
    rows = read_rows(reviews)
    rows = [
        {"body": row["text"], "stars": row["label"], "shots": rows[number // 2]["photos"]}
        for number, row in enumerate(rows[:160])
    ]
    names = {"text": "body", "label": "stars", "photos": "shots"}
    trained = vistaray.train(
        "vistanet",
        rows,
        column=names,
        preset="paper",
        set=QUICK_VISTANET | {"epochs": 1},
        name="unsplit",
        storage=store,
    )
    assert trained.leaks == {"valid": 0, "test": 0}
    result = vistaray.evaluate(trained.model_uri, table(rows[::-1]), storage=store)
    assert result.rows == trained.rows["test"]
    assert result.left_out == trained.rows["train"] + trained.rows["valid"]
    expected = {name: trained.metrics["test"][name] for name in result.metrics}
    assert result.metrics == pytest.approx(expected, abs=1e-3)

    without_photos = [{"text": f"{row['body']}!", "label": row["stars"]} for row in rows]
    new = [{"text": f"A new review {number}", "label": "positive"} for number in range(300)]
    grown = vistaray.evaluate(trained.model_uri, without_photos + new, storage=store)
    assert grown.rows == result.rows + len(new)
    halves = [vistaray.evaluate(trained.model_uri, rows[n::2], storage=store) for n in (0, 1)]
    assert sum(half.rows for half in halves) == result.rows


def test_dman_writes_a_row_for_an_unreadable_photo_and_no_formulas(
    dman, social, store, table, tmp_path
):
    rows = [
        {"id": "=cmd()", "photo": read_rows(social)[0]["photo"]},
        {"id": "-1", "photo": "=x.jpg"},
        {"id": "@a", "photo": ""},
    ]
    for name in ("out.csv", "out.parquet"):
        vistaray.predict(dman.model_uri, table(rows), output=tmp_path / name, storage=store)
    first, second, third = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [first["id"], second["id"], third["id"]] == ["'=cmd()", "-1", "'@a"]
    assert (
        json.loads(first["labels"]).keys() == {"cake", "coffee", "pizza", "salad"}
        and len(json.loads(first["embedding"])) == 128
    )
    assert (
        second["embedding"] == "" and "not found" in second["note"] and "no photo" in third["note"]
    )
    assert [*pd.read_parquet(tmp_path / "out.parquet")["id"]] == ["=cmd()", "-1", "@a"]


def test_wrong_input_loses_nothing(vistanet, reviews, store, table, tmp_path):
    lost = table([row | {"photos": [f"{row['id']}.jpg"]} for row in read_rows(reviews)[:20]])
    (output := tmp_path / "out.jsonl").write_text("earlier")
    with pytest.raises(InputError, match="20 of 20 photos"):
        vistaray.predict(vistanet.model_uri, lost, output=output, storage=store)
    with pytest.raises(InputError, match="the input itself"):
        vistaray.predict(vistanet.model_uri, lost, output=lost, storage=store)
    assert output.read_text() == "earlier"
    for uri in (
        "models:/nothing/1",
        "models:/vistanet-reviews@nobody",
        "runs:/abc/model",
        tmp_path,
    ):
        with pytest.raises(InputError):
            vistaray.load(uri, storage=store)


def test_the_callers_session_is_left_as_it_was(ray_session, store, tmp_path, monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM")
    mlflow.set_tracking_uri(own := f"sqlite:///{tmp_path}/own.db")
    del os.environ["MLFLOW_TRACKING_URI"]  # which that call exports

    def state():
        loggers = [logging.getLogger(name) for name in ("", "ray", "mlflow")]
        return (
            dict(os.environ),
            [(log.level, [*log.handlers]) for log in loggers],
            ray.get_runtime_context().get_job_id(),
        )

    try:
        with mlflow.start_run(experiment_id=mlflow.create_experiment("own", str(tmp_path))) as run:
            before = state()
            rows = [{"text": f"word {n}", "label": n % 2} for n in range(5)]
            result = vistaray.train(
                "vistanet", rows, preset="paper", set={"epochs": 1}, storage=tmp_path / "new"
            )
            assert state() == before and result.rows["train"] > 0
            assert (
                mlflow.active_run().info.run_id == run.info.run_id
                and mlflow.get_tracking_uri() == own
            )
            assert not mlflow.get_run(run.info.run_id).data.params
    finally:
        mlflow.set_tracking_uri(None)
    with pytest.raises(InputError, match="Did you mean 'storage'"):
        vistaray.load("anything", storag=store)
