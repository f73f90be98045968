"""An epoch of the `paper` VistaNet on real Yelp reviews, batching included.

The set has no photos, so each review gets three synthetic features of VGG-16's size.
"""

from collections.abc import Callable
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
from vistaray.models.vistanet.data import Batcher, Reviews, Shape
from vistaray.models.vistanet.task import LabelledReviews, VistaNetTask
from vistaray.pipelines.recipes.vistanet.sentences import Sentences
from vistaray.pipelines.runtime.process import SWITCHES, environment

FC7_WIDTH = 4096
REPEATS = 3  # of an epoch, of which the quickest counts


def _task(setting: Setting) -> VistaNetTask:
    config = VistaNetConfig(**PAPER)
    rows = [row for row in setting.rows("yelp-vistanet") if row["split"] == "train"]
    train = np.arange(len(rows))
    sentences = Sentences.of([row["text"] for row in rows], config)
    numbers = {term: number for number, term in enumerate(sentences.vocabulary(train))}

    photo_count = config.max_photos * len(rows)
    photos = Ragged.from_lengths([config.max_photos] * len(rows), np.arange(photo_count))
    features = np.random.default_rng(0).random((photo_count, FC7_WIDTH), np.float32)
    terms = sentences.terms(numbers, None)
    inputs = Reviews(sentences.of_review, terms, photos, {"photos": features.astype(np.float16)})

    shape = Shape([*"12345"], True, config.vocabulary_size, config.word_size, 0, FC7_WIDTH)
    labels = np.array([row["label"] - 1 for row in rows])
    data = LabelledReviews(shape, inputs, labels, {"train": train}, np.array([]))
    return VistaNetTask(config, data, CPU, Ranks())


def _epoch_seconds(task: VistaNetTask, step: Callable[[np.ndarray], object]) -> float:
    step(task.batches(1)[0])  # to warm up
    return min(timed(lambda: [*map(step, task.batches(0))])[0] for _ in range(REPEATS))


def _ours(setting: Setting) -> tuple[float, None]:
    task = _task(setting)
    learner = Learner(task)
    return _epoch_seconds(task, lambda rows: learner.step(rows, 0, 100)), None


def _plain(setting: Setting, packed: bool) -> tuple[float, None]:
    task = _task(setting)
    network = task.build()
    optimizer = torch.optim.RMSprop(network.parameters(), task.config.lr, alpha=0.9)

    def step(rows: np.ndarray) -> None:
        batch = plain.padded_batch(task.data.inputs, rows, network.mean_photo)
        plain.vistanet_step(network, optimizer, batch, torch.tensor(task.data.labels[rows]), packed)

    return _epoch_seconds(task, step), None


@torch.no_grad()
def _check(setting: Setting) -> None:
    """The padded side can only agree where there is no padding: one sentence, repeated."""
    task = _task(setting)
    network = task.build().eval()
    rows = np.arange(task.config.batch_size)
    unpadded = replace(task.data.inputs, sentences=Ragged.of([[0, 0, 0]] * len(rows)))
    for reviews, packed in ((task.data.inputs, True), (unpadded, False)):
        ours = network(Batcher(reviews, CPU)(rows))[:, 0]
        batch = plain.padded_batch(reviews, rows, network.mean_photo)
        theirs = plain.vistanet_logits(network, *batch, packed)
        agree(torch.allclose(ours, theirs, atol=1e-5), "VistaNet's logits")


def run(setting: Setting) -> None:
    side(_check, setting)
    with environment(SWITCHES):  # as in a training worker
        ours = side(_ours, setting)
    ratio("VistaNet epoch, against padded torch", ours, side(_plain, setting, False), 7)
    ratio("VistaNet epoch, against packed nn.GRU", ours, side(_plain, setting, True), 3)
