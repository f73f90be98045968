import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from vistaray.models import metrics

SEEDS = st.integers(0, 10_000).map(np.random.default_rng)


@given(SEEDS)
def test_label_scores_match_scikit_learn_even_with_ties(rng):
    truth, scores = (rng.random((30, 4)) < 0.3).astype(float), rng.random((30, 4)).round(1)
    truth[0] = 1
    ours = metrics.label_scores(truth, scores)
    assert ours["map"] == pytest.approx(reference.average_precision_score(truth, scores))
    for kind in ("micro", "macro"):
        theirs = reference.precision_recall_fscore_support(
            truth, scores > 0.5, average=kind, zero_division=0
        )
        assert [ours[f"{kind}_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(
            theirs[:3]
        )
    positive = truth.ravel() > 0
    auc = metrics.shares_outscored(scores.ravel()[positive], scores.ravel()[~positive]).mean()
    assert auc == pytest.approx(reference.roc_auc_score(positive, scores.ravel()))


@given(SEEDS)
def test_class_scores_match_scikit_learn_with_a_class_the_model_lacks(rng):
    truth, probabilities = rng.integers(5, size=12), rng.dirichlet(np.ones(4), 12)
    ours, said = metrics.class_scores(truth, probabilities), probabilities.argmax(1)
    assert ours["accuracy"] == pytest.approx(reference.accuracy_score(truth, said))
    assert ours["macro_f1"] == pytest.approx(reference.f1_score(truth, said, average="macro"))


def test_precision_at_k_and_calibration_error():
    relevant, scores = (
        np.array([[1, 0], [0, 0], [1, 1]]),
        np.array([[0.9, 0.9], [0.1, 0.8], [0.5, 0.1]]),
    )
    assert metrics.precision_at(2, relevant, scores) == 0.5
    error = metrics.calibration_error(np.array([0.95, 0.95, 0.55, 0.55]), np.array([1, 0, 1, 0]))
    assert error == pytest.approx((0.45 + 0.05) / 2)


@given(SEEDS)
def test_precision_at_k_does_not_depend_on_the_order_of_tied_rows(rng):
    relevant = rng.random((12, 3)) < 0.5
    scores = rng.integers(3, size=(12, 3))
    order = rng.permutation(12)
    shuffled = metrics.precision_at(5, relevant[order], scores[order])
    assert metrics.precision_at(5, relevant, scores) == pytest.approx(shuffled)
    assert metrics.precision_at(5, relevant, 0 * scores) == pytest.approx(relevant.mean())


def test_a_label_that_the_model_lacks_is_always_missed():
    truth = np.array([[1, 1], [0, 1], [1, 1]])
    scores = metrics.label_scores(truth, np.array([[0.9], [0.1], [0.8]]))
    assert scores["map"] == scores["macro_f1"] == 0.5
    assert scores["micro_recall"] == 2 / 5 and scores["micro_precision"] == 1


@given(SEEDS, st.integers(0, 5))
def test_a_resampled_map_is_the_map_of_the_resampled_rows(rng, known):
    truth = (rng.random((15, 5)) < 0.15).astype(np.float32)
    scores = rng.random((15, known)).round(1)
    sample = rng.integers(15, size=15)
    expected = metrics.mean_average_precision(truth[sample], scores[sample])
    assert metrics.ResampledMap(truth, scores)(sample) == pytest.approx(expected)
