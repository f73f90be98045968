from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from vistaray.models.devices import CPU
from vistaray.models.dman.config import PAPER, DmanConfig
from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.links import Links, Triplets
from vistaray.models.dman.task import DmanTask
from vistaray.models.kernels import evidence
from vistaray.models.learner import Learner
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks

SMALL = {"hidden_size": 5, "second_size": 3, "batch_size": 8, "dropout": 0.0, "min_steps": 0}
NO_PAIRS = {"valid": np.zeros((0, 2), int)}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    features = {"regions": (24, 4, 6), "whole": (24, 7), "meanings": (5, 3)}
    return SocialPhotos(
        shape=Shape([*"abcde"], ["a", "y"], 6, 7, 3),
        photos=np.arange(24),
        tags=Ragged.of(rng.choice(5, rng.integers(4), replace=False) for _ in range(24)),
        labels=Ragged.of([rng.integers(2)] for _ in range(24)),
        links=Links.of(
            Ragged.of(rng.choice(17, 2, replace=False) for _ in range(14)), np.arange(24) < 20
        ),
        held_out=NO_PAIRS,
        splits={"train": np.arange(20), "valid": np.arange(20, 24)},
        features={
            name: rng.normal(size=size).astype(np.float16) for name, size in features.items()
        },
    )


def literal_y(embedder, regions):
    confidences = []
    for k in range(embedder.width):
        z = torch.stack(
            [torch.tanh(embedder.score.weight[k] @ r + embedder.score.bias[k]) for r in regions]
        )
        u = sum(a * r for a, r in zip(torch.softmax(z, 0), regions, strict=True))
        for depth, layer in enumerate(embedder.stack):
            u = (torch.relu(u) if depth else u) @ layer.weight[k] + layer.bias[k, 0]
        confidences.append(torch.sigmoid(u[0]))
    return torch.stack(confidences)


def test_the_papers_loss_and_gradients_match_a_pass_for_each_branch(data):
    task = DmanTask(DmanConfig(**PAPER | SMALL | {"tag_weight": 0.3}), data, CPU, Ranks())
    network = task.build()
    for weight in network.embedder.parameters():
        weight.data.normal_(0, 0.7)
    step = task.batches(0)[0]
    triplets = Triplets.draw(
        step.anchors, step.partners, data.links, 3, np.random.default_rng(step.seed)
    )
    assert (step.partners < 0).any() and len(triplets.rows)

    def y(photo):
        return literal_y(network.embedder, torch.tensor(data.features["regions"][photo]).float())

    hinges = [
        F.relu(0.3 - F.cosine_similarity(y(a), y(p), 0) + F.cosine_similarity(y(a), y(n), 0))
        for a, p, n in triplets.photos[triplets.rows]
    ]
    tags = torch.tensor(data.tags.flags(5))
    errors = [
        -(10 * tags[a] * y(a).log() + (1 - tags[a]) * (1 - y(a)).log()).sum()
        for a in step.anchors
        if tags[a].any()
    ]
    slow, fast = (
        torch.stack(hinges).mean() + 0.3 * torch.stack(errors).mean(),
        task.loss(network, step),
    )
    torch.testing.assert_close(fast, slow)
    weights = [*network.embedder.parameters()]
    for ours, theirs in zip(
        *(torch.autograd.grad(loss, weights) for loss in (fast, slow)), strict=True
    ):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", [evidence.RegionEvidence, evidence.ChunkedRegionEvidence])
def test_the_soft_maximum_matches_its_formula(kind, monkeypatch):
    monkeypatch.setattr(evidence, "SCORES_AT_ONCE", 2 * 9 * 4)  # two photos, and then one
    regions = (3 * torch.randn(3, 9, 2, dtype=torch.float64)).requires_grad_()
    tags = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(kind()(regions, tags), (regions @ tags.T).exp().mean(1).log())
    assert torch.autograd.gradcheck(kind(), (regions, tags))


def trained(data, **settings):
    task = DmanTask(DmanConfig(**SMALL | settings), data, CPU, Ranks())
    learner = Learner(task)
    for number, step in enumerate(task.batches(0) * task.iterates):
        learner.step(step, number, 3)
    task.finish(learner.network.eval())
    return task, learner.network


@pytest.mark.parametrize(
    "settings",
    [{}, PAPER | SMALL, {"attention": False}, {"embedder": "cca"}, {"embedder": "plain"}],
)
def test_a_prediction_does_not_depend_on_batch_mates(data, settings):
    task, network = trained(data, **settings)
    together = network.outcome(task._run(network, np.arange(24)))
    for row in (0, 7, 23):
        for alone, whole in zip(
            network.outcome(task._run(network, np.array([row]))), together, strict=True
        ):
            torch.testing.assert_close(alone[0], whole[row])


def test_labels_never_reach_the_embedding(data):
    flipped = replace(data, labels=Ragged(data.labels.offsets, 1 - data.labels.values))
    (_, one), (_, other) = trained(data, dropout=0.2), trained(flipped, dropout=0.2)
    torch.testing.assert_close(
        one.embedder.state_dict(), other.embedder.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(one.classifier.attend.weight, other.classifier.attend.weight)


def test_a_photos_own_tags_change_its_labels_only(data):
    task, network = trained(data)
    with_tags, without = (
        network.outcome(
            network(*task._pixels(np.arange(4)), torch.full((4, 5), on) * torch.eye(5)[0])
        )
        for on in (1.0, 0.0)
    )
    assert torch.equal(with_tags.embedding, without.embedding) and torch.equal(
        with_tags.tags, without.tags
    )
    assert not torch.equal(with_tags.labels, without.labels)


def test_a_map_peaks_on_the_region_that_shows_the_tag(data):
    rng, tags = np.random.default_rng(0), data.tags.flags(5)
    regions, places = 0.1 * rng.normal(size=(24, 25, 6)), rng.choice([6, 8, 12, 16, 18], 24)
    regions[np.arange(24), places, 0] += 4 * tags[:, 0]
    features = {"regions": regions.astype(np.float16)}
    data = replace(
        data, shape=replace(data.shape, whole_width=0, meaning_width=0), features=features
    )
    task, network = trained(data)
    shown = np.flatnonzero(tags[:, 0])
    maps = network.maps(*task._pixels(shown))
    torch.testing.assert_close(maps.sum(2), torch.ones(len(shown), 5))
    assert len(shown) >= 3 and (maps[:, 0].argmax(1).numpy() == places[shown]).all()
