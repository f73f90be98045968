"""From a table to DMAN's scores, without Ray: on the features and model that 0.1.0 stored."""

from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vistaray
from tests.released.archive import model_of
from tests.support import read_rows
from vistaray import InputError
from vistaray.jobs.options import request_of
from vistaray.models.devices import CPU
from vistaray.models.dman.config import PAPER, DmanConfig
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.scores import Truth, photo_scores
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.dman import links
from vistaray.pipelines.recipes.dman.recipe import RECIPE
from vistaray.pipelines.recipes.predictor import Answers
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch
from vistaray.pipelines.training.loop import Loop

SMALL = {"tag_encoder": None, "epochs": 2, "min_steps": 0, "hidden_size": 4, "second_size": 4}


def prepared(rows, **settings):
    request = request_of("dman", rows, {"set": SMALL | settings})
    return request.config, RECIPE.prepare(request, request.read(), Cluster(), Stopwatch())


def scores_of_training(rows, folder, **settings):
    config, ready = prepared(rows, **settings)
    config = DmanConfig(
        **asdict(config) | {"metric": RECIPE.usable_metric(config.metric, ready.data)}
    )
    features = {name: chosen.staged(str(folder)) for name, chosen in ready.features.items()}
    task = RECIPE.task(config, ready.data, features, CPU, Ranks())
    loop = Loop(task, str(folder / "run"))
    history = loop.run().history
    scores, outputs = task.evaluate(loop.network, "test")
    RECIPE.write_report(ready, outputs, "test", str(folder))
    assert RECIPE.trivial_scores(ready, "test").keys() <= scores.keys()
    return history, task.evaluate(loop.network, "valid")[0], scores


@pytest.fixture
def model(released):
    return model_of("dman-default")


@pytest.fixture
def rows(released):
    return read_rows("dman.jsonl")


def with_a_new_label(rows):
    return [
        row | {"labels": [*row["labels"], "zebra"]} if row["split"] == "test" else row
        for row in rows
    ]


def test_labels_that_training_never_saw_count_as_mistakes(model, rows, tmp_path, capsys):
    count = len({label for row in rows if row["split"] == "test" for label in row["labels"]})
    pairs = [
        [vistaray.evaluate(model, table).metrics for table in (rows, with_a_new_label(rows))],
        [
            scores_of_training(table, tmp_path / name)[2]
            for name, table in {"known": rows, "new": with_a_new_label(rows)}.items()
        ],
    ]
    for known, new in pairs:
        assert new["map"] == pytest.approx(known["map"] * count / (count + 1))
        assert new["macro_recall"] == pytest.approx(known["macro_recall"] * count / (count + 1))
    assert capsys.readouterr().err.count("such as 'zebra'. They count as mistakes") == 2


def test_a_table_without_labels_is_chosen_and_scored_by_its_tags(model, rows, tmp_path):
    rows = [row | {"labels": []} for row in rows]
    history, _, scores = scores_of_training(rows, tmp_path)
    assert history[0].keys() == {"epoch", "train_loss", "tag_map"}
    assert scores.keys() == vistaray.evaluate(model, rows).metrics.keys() == {"tag_map"}
    for metric in ("macro_f1", "p_at_50", "tag_p_at_50"):
        with pytest.raises(InputError, match=f"The metric {metric} needs .* can give tag_map"):
            RECIPE.usable_metric(metric, prepared(rows)[1].data)


def test_an_epochs_map_is_over_labels_with_the_papers_classifier_too(rows, tmp_path):
    history, valid, _ = scores_of_training(rows, tmp_path, classifier="embedding", epochs=1)
    assert history[0]["map"] == pytest.approx(valid["map"])


def test_validation_without_a_tagged_row_takes_some_from_training(rows):
    rows = [
        row | {"labels": [], "tags": [] if row["split"] == "valid" else row["tags"]} for row in rows
    ]
    data = prepared(rows)[1].data
    assert 0 < len(data.tagged("valid")) < len(data.tagged("train"))
    assert len(data.splits["test"]) == 8


def test_untagged_rows_are_not_scored(model, rows):
    test = [row | {"labels": []} for row in rows if row["split"] == "test"]
    untagged = [row | {"tags": tags} for row, tags in zip(test, ([], ["unheard-of"]), strict=False)]
    with_them = vistaray.evaluate(model, untagged + test[2:])
    without = vistaray.evaluate(model, test[2:])
    assert with_them.rows == without.rows and with_them.metrics == pytest.approx(without.metrics)


@pytest.mark.parametrize(
    ("count", "rankings"),
    [(1, []), (10, ["map"]), (40, ["map", "p_at_10"]), (51, ["map", "p_at_10", "p_at_50"])],
)
def test_a_score_that_too_few_rows_cannot_support_is_left_out(count, rankings):
    """The rows that have neither tags nor labels do not make up the number."""
    flags = (np.arange(100) < count)[:, None].astype(np.float32)
    chances = np.random.default_rng(0).random((100, 1))
    scores = photo_scores(Truth(["sky"], flags, ["Sky"], flags), chances, chances)
    found = {name for name in scores if "map" in name or "p_at" in name}
    assert found == {*rankings, *(f"tag_{name}" for name in rankings)}


def test_a_contest_gives_no_credit_for_a_label_that_a_model_lacks():
    said = [("a",), ("b",), ("c",), (), ("a",)]
    rows = [Row("", "", labels=labels) for labels in said]
    perfect = np.array([[1, 0], [0, 1], [0, 0], [1, 1], [0, 0]], np.float32)
    readable = np.array([True, True, True, True, False])
    models = [SimpleNamespace(shape=Shape(["t"], names, 1, 0, 0)) for names in (["a", "b"], ["B"])]
    parts = [
        Answers(rows, {"labels": p, "readable": readable}, {}, {})
        for p in (perfect, perfect[:, 1:])
    ]
    score = RECIPE.common_score(models, parts)
    assert score.metric == "map" and score.counted.tolist() == [True, True, True, False, False]
    assert score.of(np.arange(3)) == pytest.approx([2 / 3, 1 / 3])


@given(st.integers(0, 10_000).map(np.random.default_rng), st.sampled_from([150, 200]))
def test_the_order_direction_and_repeats_of_links_change_nothing(rng, linked_rows):
    sides = np.array(["train"] * 150 + ["valid", "test"] * 25)
    pairs = rng.integers(linked_rows, size=(600, 2))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    relisted = rng.permuted(rng.permutation(np.concatenate([pairs, pairs[:50]])), axis=1)
    one, other = (links.divide(Ragged.of(listed), sides, 0.05) for listed in (pairs, relisted))
    np.testing.assert_equal(one[0].members.values, other[0].members.values)
    np.testing.assert_equal(one[1], other[1])


def test_links_to_ids_in_an_unread_column_are_refused():
    table = [{"photo_id": n, "photo": f"{n}.npy", "tags": "a|b"} for n in range(1, 21)]
    pairs = [{"source": 1, "target": 2}, {"source": 3, "target": 4}]
    with pytest.raises(InputError, match="--column id=photo_id"):
        request_of("dman", table, {"links": pairs}).read()
    examples = request_of("dman", table, {"links": pairs, "column": {"id": "photo_id"}}).read()
    assert [examples.rows[place].id for place in examples.links.values] == [*"1234"]


def test_the_page_marks_the_rows_that_training_saw(model, rows, tmp_path):
    shown = [next(row for row in rows if row["split"] == side) for side in ("test", "train")]
    vistaray.explain(model, shown, output=tmp_path / "page.html")
    lead, *cards = (tmp_path / "page.html").read_text().split("<article")
    assert ["Seen in training" in card for card in cards] == [False, True]
    assert "saw 1 of these" in lead


@pytest.mark.parametrize("preset", [{}, PAPER])
def test_only_a_whole_config_of_the_first_release_is_upgraded(preset):
    today = asdict(DmanConfig(**preset))
    added = ("whole_photo", "standardize_regions", "weigh_links")
    saved = {name: value for name, value in today.items() if name not in added}
    assert RECIPE.upgraded_settings(saved) == today | {"weigh_links": False}
    assert RECIPE.upgraded_settings({"lr": 0.1}) == {"lr": 0.1}
