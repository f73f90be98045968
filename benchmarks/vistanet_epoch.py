"""An epoch of the `paper` VistaNet on real Yelp reviews, batching included.

The set has no photos, so each review gets three synthetic features of VGG-16's size.
"""

from dataclasses import replace

import numpy as np
import torch

from benchmarks import plain
from benchmarks.harness import Setting, agree, ratio, side, timed
from vistaray.models.devices import CPU
from vistaray.models.learner import Learner
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.models.vistanet.config import PAPER, VistaNetConfig
from vistaray.models.vistanet.data import Reviews, Shape
from vistaray.models.vistanet.task import LabelledReviews, VistaNetTask
from vistaray.pipelines.recipes.vistanet.sentences import Sentences
from vistaray.pipelines.runtime.process import SWITCHES, environment


def _task(setting: Setting) -> VistaNetTask:
    rows, config = (
        [row for row in setting.rows("yelp-vistanet") if row["split"] == "train"],
        VistaNetConfig(**PAPER),
    )
    sentences, train = Sentences.of([row["text"] for row in rows], config), np.arange(len(rows))
    terms = sentences.terms(
        {term: number for number, term in enumerate(sentences.vocabulary(train))}, None
    )
    features = np.random.default_rng(0).random((3 * len(rows), 4096), np.float32).astype(np.float16)
    inputs = Reviews(
        sentences.of_review,
        terms,
        Ragged.from_lengths([3] * len(rows), np.arange(len(features))),
        {"photos": features},
    )
    shape = Shape([*"12345"], True, 40_000, 200, 0, 4096)
    data = LabelledReviews(
        shape, inputs, np.array([row["label"] - 1 for row in rows]), {"train": train}, np.array([])
    )
    return VistaNetTask(config, data, CPU, Ranks())


def _ours(setting: Setting) -> tuple[float, None]:
    learner = Learner(task := _task(setting))
    learner.step(task.batches(1)[0], 0, 100)
    return min(
        timed(lambda: [learner.step(rows, 0, 100) for rows in task.batches(0)])[0] for _ in range(3)
    ), None


def _plain(setting: Setting, packed: bool) -> tuple[float, None]:
    network = (task := _task(setting)).build()
    optimizer = torch.optim.RMSprop(network.parameters(), 1e-3, alpha=0.9)

    def step(rows: np.ndarray) -> None:
        batch = plain.padded_batch(task.data.inputs, rows, network.mean_photo)
        plain.vistanet_step(network, optimizer, batch, torch.tensor(task.data.labels[rows]), packed)

    step(task.batches(1)[0])
    return min(timed(lambda: [*map(step, task.batches(0))])[0] for _ in range(3)), None


@torch.no_grad()
def _check(setting: Setting) -> None:
    """The padded side can only agree where there is no padding: one sentence, repeated."""
    task = _task(setting)
    network, inputs = task.build().eval(), task.data.inputs
    even = replace(inputs, sentences=Ragged.of([[0, 0, 0]] * 32))
    for reviews, packed in ((inputs, True), (even, False)):
        task.batcher.reviews, rows = reviews, np.arange(32)
        theirs = plain.vistanet_logits(
            network, *plain.padded_batch(reviews, rows, network.mean_photo), packed
        )
        agree(
            torch.allclose(network(task.batcher(rows))[:, 0], theirs, atol=1e-5),
            "VistaNet's logits",
        )


def run(setting: Setting) -> None:
    side(_check, setting)
    with environment(SWITCHES):  # as in a training worker
        ours = side(_ours, setting)
    ratio("VistaNet epoch, against padded torch", ours, side(_plain, setting, False), 7)
    ratio("VistaNet epoch, against packed nn.GRU", ours, side(_plain, setting, True), 3)
