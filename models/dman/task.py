"""How DMAN is trained and scored."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vistaray.models.devices import Features, send
from vistaray.models.dman.baselines import LinearEmbedder
from vistaray.models.dman.calibration import calibrated
from vistaray.models.dman.classifier import EmbeddingClassifier
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.links import Links, Triplets
from vistaray.models.dman.network import Dman, Logits
from vistaray.models.dman.scores import photo_scores
from vistaray.models.dman.sharp import SharpEmbedder
from vistaray.models.metrics import Scores, auc
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.models.task import Outputs, Task

NEIGHBOURS = 8  # drawn for each photo's borrowed tags, at one link and at two
MOST_ROWS_IN_MEMORY = 30_000  # for the closed forms and the paper's classifier
INFERENCE_BATCH = 32


@dataclass
class SocialPhotos:
    shape: Shape
    photos: np.ndarray  # row -> distinct photo
    tags: Ragged
    labels: Ragged  # empty for a row without labels
    links: Links  # among training rows
    held_out: dict[
        str, np.ndarray
    ]  # for valid and test, [n, 2] linked rows that are not trained on
    splits: dict[str, np.ndarray]
    features: dict[str, np.ndarray] = field(default_factory=dict)  # "regions", "whole", "meanings"


class Step(NamedTuple):
    anchors: np.ndarray
    partners: np.ndarray
    seed: int


def link_loss(embedding: Tensor, triplets: Tensor, margin: float) -> Tensor:
    """The mean hinge over [n, 3] triplets of rows, by cosine similarity."""
    unit = F.normalize(embedding)
    similarity = (unit @ unit.T).float()
    anchor, positive, negative = triplets.T
    hinge = F.relu(margin - similarity[anchor, positive] + similarity[anchor, negative])
    return hinge.sum() / max(len(triplets), 1)


class DmanTask(Task):
    config: DmanConfig
    network: Dman

    def __init__(
        self, config: DmanConfig, data: SocialPhotos, device: torch.device, ranks: Ranks
    ) -> None:
        self.config, self.data, self.device, self.ranks = config, data, device, ranks
        self.splits, self.iterates = data.splits, not config.closed_form
        self.photos = data.photos[self.photo_owners()]
        self.regions = Features(data.features["regions"], device, room=0.5)
        self.whole = (
            Features(data.features["whole"], device, 0.5) if data.shape.whole_width else None
        )

    def _tags(self, rows: np.ndarray) -> np.ndarray:
        return self.data.tags.take(rows).flags(len(self.data.shape.tags))

    def _labels(self, rows: np.ndarray) -> np.ndarray:
        return self.data.labels.take(rows).flags(len(self.data.shape.labels))

    def _pixels(self, rows: np.ndarray) -> tuple[Tensor, Tensor | None]:
        photos = self.photos[rows]
        return self.regions[photos], self.whole[photos] if self.whole else None

    def _run(self, network: Any, rows: np.ndarray) -> Logits:
        return network(*self._pixels(rows), send(self._tags(rows), self.device))

    def _infer(self, network: Dman, rows: np.ndarray) -> Logits:
        """Ranks exchange one matrix, so the outputs travel side by side and are parted again."""
        shapes: list[torch.Size] = []

        def side_by_side(some: np.ndarray) -> Tensor:
            outputs = self._run(network, some)
            shapes[:] = [output.shape[1:] for output in outputs]
            return torch.cat([output.flatten(1) for output in outputs], 1)

        matrix = self.ranks.infer(side_by_side, rows, INFERENCE_BATCH)
        parts = matrix.split([shape.numel() for shape in shapes], 1)
        return Logits(*(p.reshape(len(rows), *s) for p, s in zip(parts, shapes, strict=True)))

    def _summaries(self, rows: np.ndarray) -> Tensor:
        if self.whole:
            return self.whole[self.photos[rows]].cpu()
        return Ranks().infer(
            lambda part: Dman.summarize(*self._pixels(part)), rows, INFERENCE_BATCH
        )

    def build(self) -> Dman:
        self.network = network = Dman(self.config, self.data.shape)
        train = self.splits["train"]
        network.standardize_regions.fit(self.regions.array, self.photos[train], most=128)
        if self.data.shape.meaning_width:
            meanings = torch.tensor(self.data.features["meanings"]).float()
            network.meanings = F.normalize(meanings - meanings.mean(0))
        if network.reads_summary:
            rows, valid = _spaced(train, MOST_ROWS_IN_MEMORY), _spaced(self.splits["valid"], 5000)
            summaries = self._summaries(rows)
            network.standardize_summary.fit(summaries.numpy(), np.arange(len(rows)))
            sample = network.standardize_summary(summaries), torch.from_numpy(self._tags(rows))
            if isinstance(network.embedder, SharpEmbedder):
                network.embedder.start_from(*sample)
            elif isinstance(network.embedder, LinearEmbedder):
                held = network.standardize_summary(self._summaries(valid))
                network.embedder.fit(sample, (held, torch.from_numpy(self._tags(valid))))
        return network

    def one_pass(self, rng: np.random.Generator, batch_size: int) -> list[Step]:
        anchors, partners = self.data.links.pair_up(self.splits["train"], rng)
        cuts = (slice(start, start + batch_size) for start in range(0, len(anchors), batch_size))
        return [Step(anchors[cut], partners[cut], int(rng.integers(2**62))) for cut in cuts]

    def _targets(self, anchors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """People leave out most tags that apply, so a photo borrows those of its neighbours."""
        own = self._tags(anchors)
        if not (self.config.neighbour_tags and len(self.data.links.members)):
            return own
        near = self.data.links.neighbours(np.repeat(anchors, NEIGHBOURS), rng)
        far = self.data.links.neighbours(np.maximum(near, 0), rng)
        lenders = self.data.tags.take(np.concatenate([near[near >= 0], far[near >= 0]]))
        borrowers = np.tile(np.flatnonzero(near >= 0) // NEIGHBOURS, 2)[lenders.owners]
        np.add.at(own, (borrowers, lenders.values), self.config.neighbour_tags / (2 * NEIGHBOURS))
        return np.minimum(own, 1)

    def _own_losses(self, found: Logits, rows: np.ndarray, targets: np.ndarray) -> Tensor:
        """[rows]: each photo's loss on its tags and labels."""
        tags, labels = found.tags[:, : self.network.embedder.trained_views], found.labels
        errors = F.binary_cross_entropy_with_logits(
            tags,
            send(targets, self.device)[:, None].expand_as(tags),
            pos_weight=tags.new_full((1,), self.config.positive_weight),
            reduction="none",
        )
        losses = self.config.tag_weight * errors.sum(2).mean(1)
        if not labels.shape[2]:
            return losses
        truth = send(self._labels(rows), self.device)[:, None].expand_as(labels)
        labelled = truth.amax(2, keepdim=True)
        errors = F.binary_cross_entropy_with_logits(labels, truth, labelled, reduction="none")
        return losses + errors.mean((1, 2))

    def loss(self, network: Any, batch: Step) -> Tensor:
        config, rng, count = self.config, np.random.default_rng(batch.seed), len(batch.anchors)
        partners = batch.partners if config.link_weight else np.full(count, -1)
        triplets = Triplets.draw(batch.anchors, partners, self.data.links, config.negatives, rng)
        targets = self._targets(batch.anchors, rng)

        def run(places: np.ndarray) -> Tensor:
            """Ranks exchange only embeddings and losses. Those past the anchors are not counted."""
            rows = triplets.photos[places]
            found = self._run(network, rows)
            losses = self._own_losses(found, rows, targets[places % count])
            return torch.cat([found.embedding, losses[:, None]], 1)

        shared = self.ranks.forward(run, np.arange(len(triplets.photos)))
        links = link_loss(shared[:, :-1], send(triplets.rows, self.device), config.margin)
        return config.link_weight * links + shared[:count, -1].mean()

    def _scores(self, network: Dman, split: str, final: bool) -> tuple[Scores, Outputs]:
        rows = self.splits[split]
        with torch.no_grad():
            embedding, tags, labels = network.outcome(self._infer(network, rows))
        truth = self._labels(rows)
        if not final and isinstance(network.classifier, EmbeddingClassifier):
            truth = np.zeros_like(truth)  # that classifier is not trained yet
        distances = network.embedder.distances(embedding, tags).numpy() if final else None
        scores = photo_scores(
            self.data.shape, self._tags(rows), truth, tags.numpy(), labels.numpy(), distances
        )
        if len(pairs := self.data.held_out[split]) > 1 and (
            final or self.config.metric == "link_auc"
        ):
            scores["link_auc"] = self._link_auc(network, pairs)
        return scores, {"labels": labels.numpy()} if self.data.shape.labels else {
            "tags": tags[:, :20].numpy()
        }

    def _link_auc(self, network: Dman, pairs: np.ndarray) -> float:
        """Held-out links against the same photos paired at random."""
        rows, ends = np.unique(pairs, return_inverse=True)
        unit = F.normalize(self._infer(network, rows).embedding)
        similarity = (unit[ends[:, 0]] @ unit[ends[:, 1]].T).numpy()
        unlinked = ~np.eye(len(pairs), dtype=bool) & (pairs[:, :1] != pairs[:, 1])
        return auc(similarity.diagonal(), similarity[unlinked]) if unlinked.any() else 0.5

    def validate(self, network: Dman) -> Scores:
        return self._scores(network, "valid", final=False)[0]

    def evaluate(self, network: Dman, split: str) -> tuple[Scores, Outputs]:
        return self._scores(network, split, final=True)

    def finish(self, network: Dman) -> None:
        valid = _spaced(self.splits["valid"], 2000)
        logits, truth = self._infer(network, valid), torch.tensor(self._labels(valid))
        labelled = truth.any(1)
        if isinstance(network.classifier, EmbeddingClassifier):
            train = self.splits["train"]
            train = _spaced(train[self.data.labels.lengths[train] > 0], MOST_ROWS_IN_MEMORY)
            embedding = self._infer(network, train).embedding
            torch.manual_seed(self.config.seed)
            held = logits.embedding[labelled], truth[labelled]
            network.classifier.fit((embedding, torch.tensor(self._labels(train))), held)
        if self.config.calibrate:
            with torch.no_grad():
                _, tags, labels = network.with_labels(logits)
            network.tag_mix.copy_(
                calibrated(tags, torch.tensor(self._tags(valid)), network.tag_mix)
            )
            network.label_mix.copy_(
                calibrated(labels[labelled], truth[labelled], network.label_mix)
            )


def _spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: -(-len(rows) // most)]
