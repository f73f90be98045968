"""Using a saved model, without Ray. The models are the tiny ones that 0.1.0 stored."""

import base64
import io
import json
from dataclasses import replace
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from PIL import Image

import vistaray
from tests.released.archive import NAMES, model_of
from tests.support import numbers, read_rows
from vistaray import InputError
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inference.payload import pixels_to_decode
from vistaray.pipelines.inference.saved import MANIFEST, read_bundle, write_bundle
from vistaray.pipelines.inference.tables import Inference
from vistaray.pipelines.inputs.tables import Reading
from vistaray.pipelines.recipes.predictor import CommonScore
from vistaray.pipelines.registry.contest import contest, gain_interval
from vistaray.pipelines.registry.models import save_model

pytestmark = pytest.mark.usefixtures("released")
RENAMED = {"text": "body", "photos": "shots", "label": "stars"}


def bundle_of(name, **changes):
    return replace(read_bundle(str(model_of(name))), **changes)


def renamed(rows, names=RENAMED):
    return [{names.get(key, key): cell for key, cell in row.items()} for row in rows]


def without(rows, column):
    return [{key: cell for key, cell in row.items() if key != column} for row in rows]


@pytest.mark.parametrize("model", ["vistanet", "dman"])
def test_a_model_of_the_first_release_is_scored_on_its_own_test_rows(model):
    folder = model_of(f"{model}-default")
    rows = without(read_rows(f"{model}.jsonl"), "split")
    expected = vistaray.evaluate(folder, f"{model}.jsonl")
    assert (expected.rows, expected.left_out) == (8, 0)
    result = vistaray.evaluate(folder, rows)
    assert (result.rows, result.left_out) == (8, 32) and "Left out 32 row(s)" in repr(result)
    assert result.metrics == pytest.approx(expected.metrics, abs=1e-4)
    assert vistaray.evaluate(folder, rows[:20]).rows == 4
    with pytest.raises(InputError, match="has seen all 4 row"):
        vistaray.evaluate(folder, rows[1:5])


@pytest.mark.parametrize("model", ["vistanet", "dman"])
def test_explain_marks_the_rows_that_were_seen(model):
    for split, marked in (("test", 0), ("valid", 8)):
        rows = read_rows(f"{model}.jsonl", split)
        vistaray.explain(model_of(f"{model}-default"), rows, output="page.html")
        assert Path("page.html").read_text().count("Seen in training") == marked


@pytest.mark.parametrize("name", NAMES)
def test_no_setting_of_a_saved_model_is_dropped_or_takes_a_default(name, tmp_path):
    bundle = bundle_of(name)
    write_bundle(bundle, str(tmp_path))
    again = read_bundle(str(tmp_path))
    assert again.config == bundle.config
    assert again.memory.identities.tolist() == bundle.memory.identities.tolist()

    saved = json.loads((tmp_path / MANIFEST).read_text())
    altered = {key: without([saved["config"]], key)[0] for key in saved["config"]}
    altered["retired"] = saved["config"] | {"retired": 1}
    for setting, config in altered.items():
        (tmp_path / MANIFEST).write_text(json.dumps(saved | {"config": config}))
        with pytest.raises(InputError, match=f"setting '{setting}'"):
            read_bundle(str(tmp_path))


def test_a_model_reads_tables_by_the_names_that_it_was_trained_with(tmp_path):
    write_bundle(bundle_of("vistanet-default", columns=RENAMED), str(tmp_path))
    rows = read_rows("vistanet.jsonl")
    model = vistaray.load(tmp_path)
    expected = numbers(read_rows("answers/vistanet-default.jsonl"), "probabilities")
    with_a_decoy = [row | {"text": "bad bad bad"} for row in renamed(rows)]
    for table in (rows, renamed(rows), with_a_decoy):
        answers = model.predict(table).to_dict("records")
        np.testing.assert_allclose(numbers(answers, "probabilities"), expected, atol=1e-3)
    scores = vistaray.evaluate(tmp_path, rows).metrics
    assert vistaray.evaluate(tmp_path, renamed(rows)).metrics == scores
    assert vistaray.explain(tmp_path, renamed(rows), output="page.html").rows == 40


def test_a_served_model_finds_photos_under_each_of_their_names_and_refuses_another(tmp_path):
    save_model(bundle_of("vistanet-default", columns=RENAMED), str(tmp_path / "model"))
    rows = read_rows("vistanet.jsonl")[:3]
    for row in rows:
        row["photos"] = [base64.b64encode(Path(row["photos"][0]).read_bytes()).decode()]
    expected = numbers(read_rows("answers/vistanet-default.jsonl")[:3], "probabilities")
    singular = renamed(rows, {"photos": "photo"})
    mixed = [rows[0], renamed(rows)[1], singular[2]]
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    for request in (rows, renamed(rows), singular, mixed, pd.DataFrame(mixed, index=[7, 7, 1])):
        answers = model.predict(request).to_dict("records")
        np.testing.assert_allclose(numbers(answers, "probabilities"), expected, atol=1e-3)
    for request, message in (
        ([rows[0] | singular[0]], "both photos and photo"),
        (without(rows, "text"), "no field 'body'"),
        (renamed(rows, {"photos": "snaps"}), "snaps"),
    ):
        with pytest.raises(MlflowException, match=message):
            model.predict(request)


@pytest.mark.parametrize(
    ("options", "pixels"),
    [
        ({"format": "PNG"}, 2400 * 1600),
        ({"format": "JPEG"}, 300 * 200),
        ({"format": "JPEG", "progressive": True}, 2400 * 1600 / 2),
    ],
)
def test_the_cost_of_a_photo_is_read_from_its_header(options, pixels):
    Image.new("L", (2400, 1600)).save(file := io.BytesIO(), **options)
    assert pixels_to_decode(file.getvalue()[:1000], side=168) == pixels


def interval_for(candidate_right, champion_right):
    right = np.array([candidate_right, champion_right])
    everything = np.ones(right.shape[1], bool)
    score = CommonScore("accuracy", everything, lambda places: right[:, places].mean(1).tolist())
    return gain_interval(score, Ragged.of([place] for place in range(len(everything))), sign=1)


def test_the_bootstrap_is_paired():
    """Both candidates lead by 2 points in 1,000 rows, but only one never loses a row."""
    champion = np.arange(1000) < 500
    low, high = interval_for(np.arange(1000) < 520, champion)
    error = 1.96 * np.sqrt(0.02 * 0.98 / 1000)
    assert (low, high) == pytest.approx((0.02 - error, 0.02 + error), abs=0.002)
    low, high = interval_for(np.arange(1000) >= 480, champion)
    assert low < 0 < high
    assert interval_for([True] * 5, [False] * 5) is None


def test_a_contest_reads_each_model_by_its_names_and_ignores_the_order_of_rows():
    candidate = bundle_of("vistanet-default", columns=RENAMED)
    champion = bundle_of("vistanet-paper")
    rows = read_rows("vistanet.jsonl")
    new = [{"text": "good food " * (1 + n), "label": 1 + n % 3} for n in range(30)]
    inference = Inference(Reading(), store=None)
    verdict = contest(candidate, champion, rows + new, inference)
    assert (verdict.metric, verdict.rows, verdict.left_out) == ("macro_f1", 38, 32)
    assert contest(candidate, champion, renamed(rows + new)[::-1], inference) == verdict
    assert not contest(champion, champion, rows + new, inference).won
