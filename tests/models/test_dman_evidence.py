"""What DMAN takes as evidence: not a missing tag, and not a link that validation disowns."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from vistaray.models.devices import CPU
from vistaray.models.dman.config import PAPER, DmanConfig
from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.links import NOBODY, Links
from vistaray.models.dman.task import DmanTask, Step
from vistaray.models.learner import Learner
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks

SMALL = {"hidden_size": 8, "second_size": 8, "batch_size": 32, "epochs": 2, "min_steps": 40}
BRISK = {"lr": 0.03}  # so that these few steps show what the links do
SUBJECTS = 6
WIDTH = 24
ROWS = 480
SUBJECT_OF = np.arange(ROWS) % SUBJECTS
NO_PAIRS = np.zeros((0, 2), int)


def library(albums=None, tagged=1.0, labels=False):
    """Noisy photos of a few subjects. A share `tagged` has its subject as a tag, and the others
    only a tag that says nothing."""
    rng = np.random.default_rng(0)
    looks = rng.normal(size=(SUBJECTS, WIDTH))
    regions = 0.4 * looks[SUBJECT_OF, None] + rng.normal(size=(ROWS, 2, WIDTH))
    names = [f"subject {number}" for number in range(SUBJECTS)]
    tags = np.where(rng.random(ROWS) < tagged, SUBJECT_OF, SUBJECTS)
    splits = {"train": np.arange(300), "valid": np.arange(300, 390), "test": np.arange(390, ROWS)}
    groups = Ragged.of([] if albums is None else [np.flatnonzero(albums == a) for a in range(6)])
    held_out = {"valid": NO_PAIRS, "test": NO_PAIRS}
    if albums is not None:
        everywhere = Links.of(groups, np.arange(ROWS) < 390)
        valid = splits["valid"]
        held_out["valid"] = np.stack([valid, everywhere.neighbours(valid, rng)], 1)
    return SocialPhotos(
        shape=Shape([*names, "photo"], names if labels else [], WIDTH, 0, 0),
        photos=np.arange(ROWS),
        tags=Ragged.of(tags[:, None]),
        labels=Ragged.of([subject] if labels else [] for subject in SUBJECT_OF),
        links=Links.of(groups, np.arange(ROWS) < 300),
        held_out=held_out,
        splits=splits,
        features={"regions": regions.astype(np.float16)},
    )


def trained(data, **settings):
    task = DmanTask(DmanConfig(**settings | SMALL), data, CPU, Ranks())
    learner = Learner(task)
    steps = [step for epoch in range(2 * task.iterates) for step in task.batches(epoch)]
    for number, step in enumerate(steps):
        learner.step(step, number, len(steps))
    task.finish(learner.network.eval())
    return task, learner.network


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def only(data, kept):
    """The table without the other rows, which must have no links."""
    places = np.cumsum(kept) - 1
    rows = np.flatnonzero(kept)
    members = Ragged(data.links.members.offsets, places[data.links.members.values])
    return replace(
        data,
        photos=data.photos[rows],
        tags=data.tags.take(rows),
        labels=data.labels.take(rows),
        links=Links.of(members, np.ones(len(rows), bool)),
        splits={name: places[split[kept[split]]] for name, split in data.splits.items()},
    )


@pytest.mark.parametrize("settings", [{}, PAPER, {"embedder": "plain"}, {"embedder": "cca"}])
def test_untagged_rows_change_neither_the_model_nor_its_scores(settings):
    data = library()
    tagged = np.random.default_rng(1).random(ROWS) < 0.2
    groups = Ragged.of(np.flatnonzero(tagged & (s == SUBJECT_OF)) for s in range(SUBJECTS))
    data = replace(data, tags=data.tags.keep(tagged), links=Links.of(groups, np.arange(ROWS) < 300))
    task, network = trained(data, **settings)
    task_alone, network_alone = trained(only(data, tagged), **settings)
    assert_same_weights(network, network_alone)
    scores = task.evaluate(network, "test")[0]
    assert scores == pytest.approx(task_alone.evaluate(network_alone, "test")[0])
    assert "tag_map" in scores and "map" not in scores


def test_an_untagged_row_teaches_its_labels_and_no_tag():
    data = library(labels=True)
    data = replace(data, tags=data.tags.keep(np.arange(ROWS) % 5 == 0))
    task, network = trained(data)
    assert set(np.concatenate([step.anchors for step in task.batches(0)])) == set(range(300))
    # Every tagged photo has one tag, so the chances add up to 1, not to the share that is tagged.
    with torch.no_grad():
        chances = network.outcome(task._infer(network, data.splits["test"])).tags
    assert float(chances.sum(1).mean()) == pytest.approx(1, abs=0.15)

    untagged = np.flatnonzero(data.tags.lengths == 0)[:32]
    network.zero_grad()
    task.loss(network, Step(untagged, np.full(32, NOBODY), seed=0)).backward()
    assert network.classifier.attend.weight.grad.any()
    assert not any(weight.grad.any() for weight in network.embedder.parameters())


def test_labelled_rows_without_tags_leave_the_tags_training_as_it_was():
    data = library(labels=True)
    tagged = np.arange(ROWS) % 5 == 0
    data = replace(data, tags=data.tags.keep(tagged))
    tasks = [
        DmanTask(DmanConfig(**SMALL), table, CPU, Ranks()) for table in (data, only(data, tagged))
    ]
    for step, alone in zip(*(task.batches(1) for task in tasks), strict=True):
        assert step.anchors[tagged[step.anchors]].tolist() == (5 * alone.anchors).tolist()


def test_a_step_stays_small_however_many_rows_are_untagged():
    data = library(labels=True)
    data = replace(data, tags=data.tags.keep(np.arange(ROWS) < 4))
    steps = DmanTask(DmanConfig(batch_size=4, min_steps=0), data, CPU, Ranks()).batches(0)
    assert max(len(step.anchors) for step in steps) <= 4 * 4
    assert set(np.concatenate([step.anchors for step in steps])) == set(range(300))


@pytest.mark.parametrize("share_by_subject", [0.0, 0.3])
def test_a_loose_album_is_left_out(share_by_subject):
    rng = np.random.default_rng(2)
    albums = np.where(rng.random(ROWS) < share_by_subject, SUBJECT_OF, rng.integers(6, size=ROWS))
    task, network = trained(library(albums))
    finding = task.findings(network)["links"]
    assert not finding.facts["helped"] and "did not help" in finding.summary
    assert_same_weights(network, trained(library())[1])

    forced_task, forced = trained(library(albums), weigh_links=False)
    assert not forced_task.findings(forced)
    by_subject = DmanTask(task.config, library(SUBJECT_OF), CPU, Ranks())
    kept_together = [by_subject.evaluate(net, "valid")[0]["link_auc"] for net in (network, forced)]
    assert kept_together[0] > kept_together[1]


def test_links_that_know_what_the_tags_leave_out_are_kept():
    data = library(SUBJECT_OF, tagged=0.05, labels=True)
    task, network = trained(data, **BRISK)
    finding = task.findings(network)["links"]
    assert finding.facts["helped"] and finding.facts["link_loss"] and finding.facts["borrowed_tags"]
    assert_same_weights(network, trained(data, weigh_links=False, **BRISK)[1])

    bare_task, bare = trained(data, link_weight=0.0, neighbour_tags=0.0, **BRISK)
    with_links = task.evaluate(network, "valid")[0]
    without = bare_task.evaluate(bare, "valid")[0]
    assert with_links["link_auc"] > without["link_auc"]
    assert with_links["p_at_10"] > without["p_at_10"]


@pytest.mark.parametrize("by_subject", [True, False])
def test_links_that_never_touch_validation_are_tried_on_spared_rows(by_subject):
    albums = SUBJECT_OF if by_subject else np.random.default_rng(2).integers(6, size=ROWS)
    data = replace(library(albums), held_out={"valid": NO_PAIRS})
    assert DmanTask(DmanConfig(), data, CPU, Ranks()).link_trial.keeps_link_loss == by_subject


def test_links_that_too_few_rows_can_vouch_for_are_left_out():
    data = library()
    data = replace(
        data,
        links=Links.of(Ragged.of([[0, 6], [1, 7]]), np.arange(ROWS) < 300),
        splits=data.splits | {"valid": np.arange(300, 305)},
    )
    task, network = trained(data)
    finding = task.findings(network)["links"]
    assert "too few" in finding.summary and not any(finding.facts.values())


def test_the_papers_classifier_gives_no_map_before_it_is_trained():
    task, network = trained(library(labels=True), **PAPER)
    between_epochs = task.validate(network)
    final = task.evaluate(network, "valid")[0]
    assert "map" in final and "map" not in between_epochs
    assert between_epochs == pytest.approx({name: final[name] for name in between_epochs})
