"""What validation decides for VistaNet: its calibration, and whether numbers are a scale."""

import numpy as np
import pytest
import torch

from vistaray.models.devices import CPU
from vistaray.models.learner import Learner
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.models.vistanet.calibration import fit_head_weights
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Reviews, Shape
from vistaray.models.vistanet.task import LabelledReviews, VistaNetTask

CLASSES = 10
WIDTH = 16
TEST_ROWS = 500
SMALL = {"hidden_size": 16, "attention_size": 4, "heads": 1, "epochs": 1, "min_steps": 150}


def table(kind, rows, numbered=True):
    """Synthetic reviews of one sentence. Topics lie anywhere; stars lie along a line."""
    rng = np.random.default_rng(0)
    count = rows + TEST_ROWS
    labels = np.arange(count) % CLASSES
    if kind == "topics":
        centres = rng.normal(size=(CLASSES, WIDTH))
    else:
        centres = 0.3 * np.outer(np.arange(CLASSES), rng.normal(size=WIDTH))
    features = centres[labels] + rng.normal(size=(count, WIDTH))
    inputs = Reviews(
        sentences=Ragged.of([row] for row in range(count)),
        terms=Ragged.of([1] for _ in range(count)),
        photos=Ragged.of([] for _ in range(count)),
        features={"text0": features.astype(np.float16)},
    )
    train, valid, test = np.split(np.arange(count), [rows * 8 // 10, rows])
    shape = Shape([str(number) for number in range(CLASSES)], numbered, 2, 0, WIDTH, 0)
    splits = {"train": train, "valid": valid, "test": test}
    return LabelledReviews(shape, inputs, labels, splits, np.full(count, ""))


def trained(data, **settings):
    """The accuracy on test rows, and the findings."""
    task = VistaNetTask(VistaNetConfig(lr=0.01, **SMALL | settings), data, CPU, Ranks())
    learner = Learner(task)
    batches = task.batches(0)
    for number, batch in enumerate(batches):
        learner.step(batch, number, len(batches))
    network = learner.network.eval()
    task.validate(network)
    scores, _ = task.evaluate(network, "test")
    return scores["accuracy"], task.findings(network)


@pytest.mark.parametrize("rows", [50, 1000])
def test_numbered_topics_score_as_named_ones_do(rows):
    numbered, findings = trained(table("topics", rows))
    named, none = trained(table("topics", rows, numbered=False))
    forced, _ = trained(table("topics", rows), ordinal=True)
    assert numbered == pytest.approx(named, abs=0.005)
    assert numbered > forced + 0.25
    assert findings["ordinal"].facts["is_scale"] is False
    assert "0 to 9" in findings["ordinal"].summary
    assert none == {}


@pytest.mark.parametrize("rows", [100, 1000])
def test_stars_are_found_to_be_a_scale_and_lose_nothing(rows):
    decided, findings = trained(table("stars", rows))
    forced, none = trained(table("stars", rows), ordinal=True)
    assert decided > forced - 0.03
    assert findings["ordinal"].facts["is_scale"] is True
    assert none == {}


def test_validation_overrules_a_linear_trial_that_was_misled(monkeypatch):
    monkeypatch.setattr("vistaray.models.vistanet.task.may_be_scale", lambda *_: True)
    accuracy, findings = trained(table("topics", 1000))
    assert accuracy > 0.85
    assert findings["ordinal"].facts["is_scale"] is False


def test_ordinal_false_treats_numbers_as_names():
    assert trained(table("stars", 100), ordinal=False) == trained(table("stars", 100, False))


def test_a_scale_is_found_with_five_validation_rows_and_no_calibration():
    _, findings = trained(table("stars", 50), calibrate=False)
    assert findings["ordinal"].facts["is_scale"] is True


def test_calibration_reads_every_row_in_any_order():
    """The first head is twice too bold. The last knows nothing, and always says class 0."""
    generator = torch.Generator().manual_seed(0)
    true_logits = torch.randn(18_000, 3, generator=generator)
    truth = torch.multinomial(true_logits.softmax(1), 1, generator=generator)[:, 0]
    always_first = torch.tensor([3.0, 0, 0]).expand_as(true_logits)
    logits = torch.stack([2 * true_logits, always_first], 1)
    by_label = truth.argsort()
    weights = fit_head_weights(logits[by_label], truth[by_label], gram_head=True)
    assert weights.tolist() == pytest.approx([0.5, 0], abs=0.03)
    assert torch.equal(weights, fit_head_weights(logits, truth, gram_head=True))
