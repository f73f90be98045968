"""The smallest whole recipe: logistic regression on the counts of a text's letters."""

from dataclasses import dataclass
from functools import cached_property
from string import ascii_lowercase
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch

from vistaray.models.config import Config
from vistaray.models.devices import send
from vistaray.models.metrics import class_scores
from vistaray.models.task import Task
from vistaray.pipelines.inputs import splits, targets
from vistaray.pipelines.inputs.tables import Roles
from vistaray.pipelines.recipes.base import Recipe
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, Predictor
from vistaray.pipelines.recipes.prepared import Prepared, describe
from vistaray.pipelines.recipes.ranges import around
from vistaray.pipelines.recipes.request import Examples


@dataclass(frozen=True)
class ToyConfig(Config):
    model: ClassVar = "toy"
    presets: ClassVar = {"default": {"lr": 0.1, "epochs": 3, "min_steps": 60}}
    metrics: ClassVar = ("accuracy", "loss")


@dataclass
class Shape:
    classes: list[str]


@dataclass
class Counted:
    shape: Shape
    letters: np.ndarray
    labels: np.ndarray
    splits: dict[str, np.ndarray]


def letters_of(rows):
    return np.array([[row.text.count(c) for c in ascii_lowercase] for row in rows], np.float32)


def network_of(shape):
    return torch.nn.Linear(len(ascii_lowercase), len(shape.classes))


class ToyTask(Task):
    def __init__(self, config, data, device, ranks):
        self.config, self.data, self.device, self.ranks = config, data, device, ranks
        self.splits = data.splits

    def _logits(self, network, rows):
        def run(part):
            return network(send(self.data.letters[part], self.device))

        return self.ranks.forward(run, rows)

    def build(self):
        return network_of(self.data.shape)

    def one_pass(self, rng, batch_size):
        rows = rng.permutation(self.splits["train"])
        return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]

    def loss(self, network, batch):
        labels = send(self.data.labels[batch], self.device)
        return torch.nn.functional.cross_entropy(self._logits(network, batch), labels)

    def validate(self, network):
        return self.evaluate(network, "valid")[0]

    def finish(self, network):
        pass

    @torch.no_grad()
    def evaluate(self, network, split):
        rows = self.splits[split]
        probabilities = self._logits(network, rows).softmax(1).cpu().numpy()
        return class_scores(self.data.labels[rows], probabilities), {}


class ToyPredictor(Predictor):
    chunk = 256

    @cached_property
    def network(self):
        return self._ready(network_of(self.shape))

    def answer(self, rows, loaded=None):
        logits = self.network(send(letters_of(rows), self.device))
        return Answers(rows, {"probabilities": logits.softmax(1).cpu().numpy()}, {}, {})

    def records(self, answers):
        best = answers.arrays["probabilities"].argmax(1)
        return [
            {"id": row.id, "label": self.shape.classes[number], "note": None}
            for row, number in zip(answers.rows, best, strict=True)
        ]

    def schema(self):
        return pa.schema({"id": "string", "label": "string", "note": "string"})

    def scores(self, answers):
        labels = targets.class_numbers(answers.rows, self.shape.classes)
        return class_scores(labels, answers.arrays["probabilities"]), len(labels)

    def summary(self):
        return f"classes {self.shape.classes}"


class ToyRecipe(Recipe):
    config_type = ToyConfig
    roles = Roles("text", (), target="label", others=("split",))
    headline = ("accuracy",)
    trivial_baseline = "guessing"

    def examples(self, request, rows):
        return Examples(targets.labelled(rows))

    def prepare(self, request, examples, cluster, watch):
        rows = examples.rows
        sides = splits.assign(rows, {})
        parts = splits.by_name(sides)
        shape = Shape(targets.classes_of(splits.training_rows(rows, sides)))
        data = Counted(shape, letters_of(rows), targets.class_numbers(rows, shape.classes), parts)
        fingerprint, memory, report = describe(rows, sides, {})
        bundle = Bundle(request.config, shape, None, memory)
        return Prepared(
            data, {}, bundle, rows, parts["valid"], fingerprint, report | {"photos": {}}
        )

    def task(self, config, data, features, device, ranks):
        return ToyTask(config, data, device, ranks)

    def trivial_scores(self, prepared, split):
        return {"accuracy": 1 / len(prepared.data.shape.classes)}

    def search_space(self, config):
        return {"lr": around(config.lr, 3)}

    def shape(self, saved):
        return Shape(**saved)

    def predictor(self, bundle, device, allow_private=False):
        return ToyPredictor(bundle, device, allow_private, outputs=[])

    def page(self, predictor, parts, title, limit):
        return b"<p>It counts letters.</p>", 0


RECIPE = ToyRecipe()
