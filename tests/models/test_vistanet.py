from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu

from vistaray.models.devices import CPU
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.models.vistanet.config import PAPER, VistaNetConfig
from vistaray.models.vistanet.data import Batcher, Reviews, Shape
from vistaray.models.vistanet.network import VistaNet
from vistaray.models.vistanet.task import LabelledReviews, VistaNetTask
from vistaray.models.vistanet.terms import words

SHAPE = Shape(["1", "2", "3"], True, terms=30, word_size=6, sentence_width=10, photo_width=7)
SMALL = {"hidden_size": 4, "attention_size": 5, "dropout": 0.0}
PAPER_CONFIG = VistaNetConfig(**PAPER | SMALL)
ROWS = np.arange(6)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    terms = Ragged.of(rng.integers(30, size=rng.integers(1, 8)) for _ in range(15))
    sentences = Ragged.of(rng.integers(15, size=n) for n in (3, 1, 5, 2, 4, 2))
    photos = Ragged.of(rng.integers(5, size=n) for n in (1, 2, 0, 3, 1, 0))
    features = {"photos": rng.normal(size=(5, 7)), "text0": rng.normal(size=(15, 10))}
    return Reviews(sentences, terms, photos, {k: v.astype(np.float16) for k, v in features.items()})


def randomised(config):
    torch.manual_seed(0)
    network = VistaNet(config, SHAPE).double()
    for weight in (*network.parameters(), network.mean_photo):
        weight.data.normal_(0, 0.5)
    return network.eval()


def batch_of(data, rows):
    batch = Batcher(data, CPU)(rows)
    return replace(
        batch,
        photo_features=batch.photo_features.double(),
        sentence_features=batch.sentence_features.double(),
    )


def literal_gru(layer, xs):
    def run(xs, h, suffix):
        w, u, b, c = (
            getattr(layer.gru, f"{n}_l0{suffix}").chunk(3)
            for n in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        for x in xs:
            r = torch.sigmoid(w[0] @ x + b[0] + u[0] @ h + c[0])
            z = torch.sigmoid(w[1] @ x + b[1] + u[1] @ h + c[1])
            h = (1 - z) * torch.tanh(w[2] @ x + b[2] + r * (u[2] @ h + c[2])) + z * h
            yield h

    backwards = [*run(xs[::-1], layer.first[1], "_reverse")][::-1]
    return [torch.cat(pair) for pair in zip(run(xs, layer.first[0], ""), backwards, strict=True)]


def weighted(scores, vectors):
    return sum(a * v for a, v in zip(torch.softmax(torch.stack(scores), 0), vectors, strict=True))


def dense(layer, head, x):
    """One head's part of a stacked layer."""
    product = layer.weight.chunk(layer.layers)[head] @ x
    return product if layer.bias is None else product + layer.bias.chunk(layer.layers)[head]


def score(part, head, h):
    return dense(part.context, head, torch.tanh(dense(part.project, head, h)))[0]


def literal_attention(part, head, hs, photos):
    documents = []
    for m in photos:
        p = torch.tanh(dense(part.photo, head, m))
        qs = [torch.tanh(dense(part.sentence, head, h)) for h in hs]
        documents.append(weighted([dense(part.context, head, p * q + q)[0] for q in qs], hs))
    return weighted([score(part.photo_score, head, d) for d in documents], documents)


def photos_of(data, row):
    return [torch.tensor(data.features["photos"][photo]).double() for photo in data.photos[row]]


def literal_paper(network, data, row):
    reader = network.reader
    vectors = []
    for sentence in data.sentences[row]:
        xs = [reader.words.weight[word] for word in data.terms[sentence]]
        hs = literal_gru(reader.word_gru, xs)
        vectors.append(weighted([score(reader.pool.score, 0, h) for h in hs], hs))
    photos = photos_of(data, row)
    slots = photos + [network.mean_photo] * (4 - len(photos))
    hs = literal_gru(reader.sentence_gru, vectors)
    d = literal_attention(network.heads.attention, 0, hs, slots)
    return dense(network.heads.output, 0, d)[None]


def literal_default(network, data, row):
    reader = network.reader
    heads = network.heads
    photos = photos_of(data, row)
    views = []
    for sentence in data.sentences[row]:
        encoded = torch.tensor(data.features["text0"][sentence]).double()
        terms = data.terms[sentence]
        bag = sum(reader.grams.table.weight[term] for term in terms) / len(terms) ** 0.5
        views.append([*gelu(reader.adapter.project(encoded)).split(4), reader.grams.widen(bag)])
    by_class = []
    by_score = []
    for head, hs in enumerate(zip(*views, strict=True)):
        d = literal_attention(heads.attention, head, hs, [network.mean_photo, *photos])
        evidence = [gelu(dense(heads.evidence, head, m)) for m in photos]
        said = sum(evidence, torch.zeros(4)) / max(len(photos), 1)
        gate = torch.sigmoid(dense(heads.gate, head, d))
        features = torch.cat([d, gate * said])
        by_class.append(dense(heads.output, head, features))
        stars = dense(heads.score, head, features)
        place = torch.tensor([-2.0, 0, 2])
        by_score.append(stars * place + 10 * heads.thresholds.view(5, 3)[head] - place**2 / 2)
    return torch.stack(by_class + by_score)


@pytest.mark.parametrize(
    ("config", "literal"),
    [(PAPER_CONFIG, literal_paper), (VistaNetConfig(**SMALL), literal_default)],
)
@pytest.mark.parametrize("eager", ["0", "1"])
def test_outputs_and_gradients_follow_the_equations(data, config, literal, eager, monkeypatch):
    monkeypatch.setenv("VISTARAY_EAGER", eager)
    network = randomised(config)
    fast, slow = (
        network(batch_of(data, ROWS)),
        torch.stack([literal(network, data, row) for row in ROWS]),
    )
    torch.testing.assert_close(fast, slow, atol=1e-10, rtol=0)
    probe, weights = torch.randn_like(fast), [*network.parameters()]
    gradients = (torch.autograd.grad((out * probe).sum(), weights) for out in (fast, slow))
    for ours, theirs in zip(*gradients, strict=True):
        assert theirs.abs().max() > 0
        torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        PAPER,
        PAPER | {"attention": "none", "photo_path": "max"},
        PAPER | {"attention": "text", "photo_path": "average"},
    ],
)
def test_a_prediction_does_not_depend_on_batch_mates(data, settings):
    network = randomised(VistaNetConfig(**settings | SMALL))
    alone = torch.cat([network(batch_of(data, ROWS[row : row + 1])) for row in ROWS])
    torch.testing.assert_close(
        network(batch_of(data, ROWS[::-1])).flip(0), alone, atol=1e-10, rtol=0
    )


@pytest.mark.parametrize(
    ("config", "matters"), [(PAPER_CONFIG, False), (VistaNetConfig(**SMALL), True)]
)
def test_only_the_default_can_use_the_photo_of_a_single_sentence(data, config, matters):
    network, other = (
        randomised(config),
        replace(data, photos=Ragged(data.photos.offsets, (data.photos.values + 1) % 5)),
    )
    before, after = (network(batch_of(reviews, np.array([1]))) for reviews in (data, other))
    assert torch.allclose(before, after, atol=1e-9) != matters


def test_words_in_several_scripts():
    assert words("I Don’t like it's taste!") == ["i", "do", "n't", "like", "it", "'s", "taste", "!"]
    assert words("很好吃ok") == ["很", "好", "吃", "ok"]
    assert words("यह अच्छा है") == ["यह", "अच्छा", "है"]


@pytest.mark.parametrize("reader", ["words", "frozen"])
@pytest.mark.parametrize(
    "setting",
    ["initial_weights", "fill_slots", "mean_from", "standardize_photos", "photo_dropout"],
)
def test_each_setting_of_the_paper_works_with_any_reader(data, reader, setting):
    def first_logits(**settings):
        config = VistaNetConfig(reader=reader, **SMALL | {"dropout": 0.5} | settings)
        splits = {"train": ROWS[:4], "valid": ROWS[4:]}
        reviews = LabelledReviews(SHAPE, data, ROWS % 3, splits, np.full(6, ""))
        task = VistaNetTask(config, reviews, CPU, Ranks())
        torch.manual_seed(0)
        return task.build()(task.batcher(ROWS))

    assert torch.equal(first_logits(), first_logits())
    assert not torch.allclose(first_logits(), first_logits(**{setting: PAPER[setting]}))
