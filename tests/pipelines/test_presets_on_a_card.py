"""Every preset of both models on the pretend card, from a table to an explanation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.pretend_cuda import CUDA, in_own_process, pretend_card
from tests.pretend_cuda.state import L4_CAPABILITY, T4_CAPABILITY
from tests.small_tables import PRESETS, Table, kernels_in_a_step, write_inputs
from vistaray.models.devices import CPU, use_card_share
from vistaray.pipelines.training.loop import Loop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("card"))


def answers_of(table, weights, device):
    """What the trained model answers and what it attends to. Its page must build too."""
    predictor = replace(table.prepared.bundle, weights=weights).predictor(device)
    rows = table.prepared.rows[:3]
    answers = predictor.answer(rows)
    assert len(predictor.records(answers)) == len(rows)
    _, shown = table.recipe.page(predictor, [answers], "Title", len(rows))
    assert shown == len(rows)
    if table.config.model == "dman":
        return predictor.answer(rows, maps=True).arrays
    _, attention = predictor.explain(rows)
    return answers.arrays | {"attention": np.concatenate([one.overall for one in attention])}


class StoppedError(Exception):
    pass


def interrupted_in_second_epoch(task):
    validate = task.validate

    def interrupt(network):
        raise StoppedError

    def validate_once(network):
        task.validate = interrupt
        return validate(network)

    task.validate = validate_once
    return task


def train(task, folder, card=None):
    """Each epoch's loss, and the finished weights. No step may wait for the card."""
    loop = Loop(task, str(folder))
    step = loop.learner.step

    def watched_step(*arguments):
        card.reset_counts()
        loss = step(*arguments)
        assert card.kernels and not card.waits, card.waits
        return loss

    if card:
        loop.learner.step = watched_step
    losses = [epoch["train_loss"] for epoch in loop.run().history]
    assert task.evaluate(loop.network, "test")[0]
    weights = {name: value.cpu().numpy() for name, value in loop.network.state_dict().items()}
    return losses, weights


@pytest.mark.parametrize(("model", "preset"), PRESETS)
@in_own_process
def test_training_on_a_card_follows_the_cpu(inputs, model, preset, tmp_path):
    """Without dropout, which each device draws in its own way."""
    table = Table(inputs, model, preset)
    expected, _ = train(table.task(CPU, dropout=0.0), tmp_path / "cpu")
    for capability, dtype, tolerance in (
        (T4_CAPABILITY, torch.float32, 1e-3),
        (L4_CAPABILITY, torch.bfloat16, 2e-2),
    ):
        with pretend_card(capability) as card:
            losses, _ = train(table.task(CUDA, dropout=0.0), tmp_path / str(dtype), card)
            np.testing.assert_allclose(losses, expected, rtol=tolerance)
            used_bfloat16 = any(kernel.dtype == torch.bfloat16 for kernel in card.kernels)
            assert used_bfloat16 == (dtype == torch.bfloat16)


@pytest.mark.parametrize(("model", "preset"), PRESETS)
@in_own_process
def test_a_card_resumes_exactly_then_predicts_and_explains_as_the_cpu_does(
    inputs, model, preset, tmp_path
):
    table = Table(inputs, model, preset)
    with pretend_card() as card:
        _, weights = train(table.task(CUDA), tmp_path / "unbroken", card)
        with pytest.raises(StoppedError):
            train(interrupted_in_second_epoch(table.task(CUDA)), tmp_path / "broken")
        use_card_share(1e-9)  # so that this time the features stay on the host
        task = table.task(CUDA)
        use_card_share(1.0)
        _, resumed = train(task, tmp_path / "broken", card)
        np.testing.assert_equal(resumed, weights)
        found = answers_of(table, weights, CUDA)
    for name, expected in answers_of(table, weights, CPU).items():
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found[name], expected, atol=5e-3, err_msg=name)
        else:
            np.testing.assert_equal(found[name], expected, err_msg=name)


@in_own_process
def test_a_default_vistanet_step_takes_few_kernels(inputs):
    """Launching a kernel takes the host longer than most of these take the card."""
    table = Table(inputs, "vistanet", "default")
    with pretend_card() as card:
        kernels = kernels_in_a_step(table.task(CUDA), card)
    assert 0 < kernels < 350, kernels
