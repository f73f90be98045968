"""How VistaNet is trained and scored."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vistaray.models.devices import send
from vistaray.models.layers import Standardize
from vistaray.models.metrics import Scores, class_scores
from vistaray.models.ranks import Ranks
from vistaray.models.task import Outputs, Task
from vistaray.models.vistanet.calibration import fit_head_weights
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import PHOTOS, Batcher, Reviews, Shape
from vistaray.models.vistanet.network import VistaNet
from vistaray.models.vistanet.readers import FrozenReader, WordReader
from vistaray.models.vistanet.upgrades import Slot, joined_slots

CARD_ROOM = 0.5  # features may take this part of the worker's share of a card


@dataclass
class LabelledReviews:
    shape: Shape
    inputs: Reviews
    labels: np.ndarray  # [reviews]; past the last class where training never saw the label
    splits: dict[str, np.ndarray]
    groups: np.ndarray  # [reviews] of strings, empty where there is none
    initial: dict[str, np.ndarray] = field(default_factory=dict)  # weights that start pretrained


def review_scores(labels: np.ndarray, probabilities: np.ndarray, groups: np.ndarray) -> Scores:
    scores = class_scores(labels, probabilities)
    for group in np.unique(groups[groups != ""]):
        within = class_scores(labels[groups == group], probabilities[groups == group])
        scores |= {f"{name}/{group}": within[name] for name in ("accuracy", "macro_f1")}
    return scores


class VistaNetTask(Task):
    config: VistaNetConfig

    def __init__(
        self, config: VistaNetConfig, data: LabelledReviews, device: torch.device, ranks: Ranks
    ) -> None:
        self.config, self.data, self.device, self.ranks = config, data, device, ranks
        self.splits, inputs = data.splits, data.inputs
        inputs = replace(inputs, photos=inputs.photos.take(self.photo_owners()))
        self.batcher = Batcher(inputs, device, room=CARD_ROOM)
        counts = np.bincount(data.labels[self.splits["train"]], minlength=len(data.shape.classes))
        weights = np.maximum(counts, 1) ** -config.balance
        self.class_weights = send(
            (weights / np.average(weights, weights=counts)).astype("f"), device
        )

    def build(self) -> VistaNet:
        network = VistaNet(self.config, self.data.shape)
        if self.data.shape.photo_width:
            self._measure_photos(network)
        if isinstance(network.reader, FrozenReader):
            self._measure_sentences(network.reader)
        if isinstance(network.reader, WordReader):
            # On a CPU it pays to give RMSProp only the rows that the batch used.
            sparse = self.config.optimizer == "rmsprop" and self.device.type == "cpu"
            network.reader.words.sparse = sparse
        pretrained = {name: torch.tensor(array) for name, array in self.data.initial.items()}
        network.load_state_dict(pretrained, strict=False)
        return network

    def _measure_photos(self, network: VistaNet) -> None:
        inputs = self.data.inputs
        measured = Standardize(self.data.shape.photo_width)
        measured.fit(inputs.features[PHOTOS], inputs.photos.take(self.splits["train"]).values)
        if self.config.standardize_photos:
            network.standardize = measured
        if self.config.mean_from == "training":
            network.mean_photo.copy_(measured.mean)

    def _measure_sentences(self, reader: FrozenReader) -> None:
        inputs = self.data.inputs
        sentences = np.unique(inputs.sentences.take(self.splits["train"]).values)
        parts = []
        for table in self.batcher.text_tables:
            part = Standardize(table.array.shape[1])
            part.fit(table.array, sentences)
            parts.append(part)
        reader.standardize.mean = torch.cat([part.mean for part in parts])
        reader.standardize.scale = torch.cat([part.scale for part in parts])

        terms = inputs.terms.take(sentences).values
        sentences_with_term = np.bincount(terms, minlength=self.data.shape.terms)
        idf = 1 + np.log((1 + len(sentences)) / (1 + sentences_with_term))
        reader.grams.idf.copy_(torch.from_numpy(idf))

    def upgraded_slots(self, names: list[list[str]], slots: dict[int, Slot]) -> dict[int, Slot]:
        return joined_slots(names, slots, self.config.all_heads)

    def one_pass(self, rng: np.random.Generator, batch_size: int) -> list[np.ndarray]:
        rows = rng.permutation(self.splits["train"])
        return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]

    def loss(self, network: Callable[..., Tensor], batch: np.ndarray) -> Tensor:
        logits = self.ranks.forward(lambda rows: network(self.batcher(rows)), batch)
        labels = send(self.data.labels[batch], self.device)[:, None].expand(-1, logits.shape[1])
        return F.cross_entropy(logits.mT, labels, self.class_weights, reduction="none").mean()

    def _logits(self, network: VistaNet, split: str) -> Tensor:
        batch = 16 if self.config.reader == "tuned" else 128
        return self.ranks.infer(lambda rows: network(self.batcher(rows)), self.splits[split], batch)

    def validate(self, network: VistaNet) -> Scores:
        """Calibrated first, so that the loss judges what an epoch knows, not how bold it is."""
        logits, labels = self._logits(network, "valid"), self.data.labels[self.splits["valid"]]
        known = labels < logits.shape[2]
        if self.config.calibrate and known.any():
            truth = torch.from_numpy(labels[known])
            gram_head = isinstance(network.reader, FrozenReader)
            network.head_weights.copy_(fit_head_weights(logits[known], truth, gram_head))
        return class_scores(labels, network.probabilities(logits).numpy())

    def finish(self, network: VistaNet) -> None:
        """Nothing is left: the best epoch's weights include their calibration."""

    def evaluate(self, network: VistaNet, split: str) -> tuple[Scores, Outputs]:
        rows = self.splits[split]
        probabilities = network.probabilities(self._logits(network, split)).numpy()
        scores = review_scores(self.data.labels[rows], probabilities, self.data.groups[rows])
        return scores, {"probabilities": probabilities}
