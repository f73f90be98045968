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
from vistaray.models.task import CARD_ROOM, Finding, Outputs, Task
from vistaray.models.vistanet.calibration import fit_head_weights
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import PHOTOS, Batcher, Reviews, Shape
from vistaray.models.vistanet.network import VistaNet
from vistaray.models.vistanet.readers import FrozenReader, WordReader
from vistaray.models.vistanet.scale import fit_output_weights, may_be_scale, scale_finding
from vistaray.models.vistanet.upgrades import Slot, joined_slots

SCORING_BATCH = 128
TUNED_SCORING_BATCH = 16  # every token of these reviews goes through the encoder


@dataclass
class LabelledReviews:
    shape: Shape
    inputs: Reviews
    labels: np.ndarray  # [reviews]; past the last class where training never saw the label
    splits: dict[str, np.ndarray]
    groups: np.ndarray  # [reviews] of strings, empty where there is none
    initial: dict[str, np.ndarray] = field(default_factory=dict)  # weights that start pretrained

    def training_counts(self) -> np.ndarray:
        """How many training rows each class has."""
        return np.bincount(self.labels[self.splits["train"]], minlength=len(self.shape.classes))


def review_scores(labels: np.ndarray, probabilities: np.ndarray, groups: np.ndarray) -> Scores:
    scores = class_scores(labels, probabilities)
    for group in np.unique(groups[groups != ""]):
        within = class_scores(labels[groups == group], probabilities[groups == group])
        scores |= {f"{name}/{group}": within[name] for name in ("accuracy", "macro_f1")}
    return scores


class VistaNetTask(Task[VistaNet, np.ndarray]):
    config: VistaNetConfig

    def __init__(
        self, config: VistaNetConfig, data: LabelledReviews, device: torch.device, ranks: Ranks
    ) -> None:
        self.config = config
        self.data = data
        self.device = device
        self.ranks = ranks
        self.splits = data.splits
        photos = data.inputs.photos.take(self.photo_owners())
        self.batcher = Batcher(replace(data.inputs, photos=photos), device, room=CARD_ROOM)
        counts = data.training_counts()
        weights = np.maximum(counts, 1) ** -config.balance
        weights /= np.average(weights, weights=counts)  # so that the mean row counts once
        self.class_weights = send(weights.astype(np.float32), device)
        self.tries_scale = False  # with two outputs a head, whether the second one trains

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
        if network.heads.has_both_outputs:
            self.tries_scale = self.ranks.agree(self._may_be_scale())
        pretrained = {name: torch.tensor(array) for name, array in self.data.initial.items()}
        network.load_state_dict(pretrained, strict=False)
        return network

    def _may_be_scale(self) -> bool:
        rows = np.concatenate([self.splits["train"], self.splits["valid"]])
        classes = len(self.data.shape.classes)
        return may_be_scale(self.batcher.reviews, rows, self.data.labels, classes)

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
        if not self.tries_scale:
            logits = logits[:, : self.config.all_heads]
        labels = send(self.data.labels[batch], self.device)
        for_each_head = labels[:, None].expand(-1, logits.shape[1])
        losses = F.cross_entropy(logits.mT, for_each_head, self.class_weights, reduction="none")
        return losses.mean()

    def _logits(self, network: VistaNet, split: str) -> Tensor:
        size = TUNED_SCORING_BATCH if self.config.reader == "tuned" else SCORING_BATCH
        return self.ranks.infer(lambda rows: network(self.batcher(rows)), self.splits[split], size)

    def validate(self, network: VistaNet) -> Scores:
        """Calibrated first, so that the loss judges what an epoch knows, not how bold it is."""
        logits = self._logits(network, "valid")
        labels = self.data.labels[self.splits["valid"]]
        known = labels < len(self.data.shape.classes)
        if known.any():
            truth = torch.from_numpy(labels[known])
            network.head_weights.copy_(self._head_weights(network, logits[known], truth))
        return class_scores(labels, network.probabilities(logits).numpy())

    def _head_weights(self, network: VistaNet, logits: Tensor, truth: Tensor) -> Tensor:
        def fit(of_one_output: Tensor) -> Tensor:
            if not self.config.calibrate:
                return torch.ones(self.config.all_heads) / self.config.all_heads
            gram_head = isinstance(network.reader, FrozenReader)
            return fit_head_weights(of_one_output, truth, gram_head)

        if self.tries_scale:
            counts = torch.from_numpy(self.data.training_counts()).clamp(min=1)
            return fit_output_weights(logits, truth, counts / counts.sum(), fit)
        weights = torch.zeros(logits.shape[1])
        weights[: self.config.all_heads] = fit(logits[:, : self.config.all_heads])
        return weights

    def findings(self, network: VistaNet) -> dict[str, Finding]:
        if not network.heads.has_both_outputs:
            return {}
        return {"ordinal": scale_finding(network.head_weights.cpu(), self.data.shape.classes)}

    def finish(self, network: VistaNet) -> None:
        """Nothing is left: the best epoch's weights include their calibration."""

    def evaluate(self, network: VistaNet, split: str) -> tuple[Scores, Outputs]:
        rows = self.splits[split]
        probabilities = network.probabilities(self._logits(network, split)).numpy()
        scores = review_scores(self.data.labels[rows], probabilities, self.data.groups[rows])
        return scores, {"probabilities": probabilities}
