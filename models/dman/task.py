"""How DMAN is trained and scored."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vistaray.models.devices import Features, send
from vistaray.models.dman.baselines import LinearEmbedder, Sample
from vistaray.models.dman.borrowing import TagBorrowing
from vistaray.models.dman.calibration import calibrated
from vistaray.models.dman.classifier import EmbeddingClassifier, FullClassifier
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.data import MOST_ROWS_IN_MEMORY, MOST_VALID_ROWS, SocialPhotos
from vistaray.models.dman.link_trial import LinkTrial, try_links
from vistaray.models.dman.links import NOBODY, Links, Triplets
from vistaray.models.dman.network import Dman, Logits
from vistaray.models.dman.scores import COMMON_TAGS, can_score_links, pair_aucs, photo_scores
from vistaray.models.dman.sharp import SharpEmbedder
from vistaray.models.metrics import Scores
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.models.sampling import spaced
from vistaray.models.task import CARD_ROOM, Finding, Outputs, Task

INFERENCE_BATCH = 32
PHOTOS_TO_STANDARDIZE_BY = 128  # each has dozens of regions
MOST_UNTAGGED_BATCHES = 3  # a step takes so many besides its tagged one, which bounds its memory
Network = Callable[..., Any]  # a `Dman`, or DDP around one


class Step(NamedTuple):
    anchors: np.ndarray
    partners: np.ndarray
    seed: int


class LinkUse(NamedTuple):
    """What training makes of the links."""

    links: Links
    loss_weight: float
    borrowing: TagBorrowing


def link_loss(embedding: Tensor, triplets: Tensor, margin: float) -> Tensor:
    """The mean hinge over [n, 3] triplets of rows, by cosine similarity."""
    unit = F.normalize(embedding)
    similarity = (unit @ unit.T).float()
    anchor, positive, negative = triplets.T
    hinge = F.relu(margin - similarity[anchor, positive] + similarity[anchor, negative])
    return hinge.sum() / max(len(triplets), 1)


class DmanTask(Task[Dman, Step]):
    config: DmanConfig
    network: Dman

    def __init__(
        self, config: DmanConfig, data: SocialPhotos, device: torch.device, ranks: Ranks
    ) -> None:
        self.config = config
        self.data = data
        self.device = device
        self.ranks = ranks
        self.splits = data.splits
        self.iterates = not config.closed_form
        self.photos = data.photos[self.photo_owners()]
        self.regions = Features(data.features["regions"], device, CARD_ROOM)
        self.whole = None
        if data.shape.whole_width:
            self.whole = Features(data.features["whole"], device, CARD_ROOM)

    # Running the network

    def _pixels(self, rows: np.ndarray) -> tuple[Tensor, Tensor | None]:
        photos = self.photos[rows]
        return self.regions[photos], self.whole[photos] if self.whole else None

    def _summaries(self, rows: np.ndarray) -> Tensor:
        """On the CPU. Each rank computes them all."""
        if self.whole:
            return self.whole[self.photos[rows]].cpu()
        return Ranks().infer(
            lambda some: Dman.summarize(*self._pixels(some)), rows, INFERENCE_BATCH
        )

    def _run(self, network: Network, rows: np.ndarray) -> Logits:
        return network(*self._pixels(rows), send(self.data.tag_flags(rows), self.device))

    def _infer(self, network: Dman, rows: np.ndarray) -> Logits:
        """Ranks exchange one matrix, so the outputs travel side by side and are parted again."""
        shapes: list[torch.Size] = []

        def side_by_side(some: np.ndarray) -> Tensor:
            outputs = self._run(network, some)
            shapes[:] = [output.shape[1:] for output in outputs]
            return torch.cat([output.flatten(1) for output in outputs], 1)

        matrix = self.ranks.infer(side_by_side, rows, INFERENCE_BATCH)
        parts = matrix.split([shape.numel() for shape in shapes], 1)
        return Logits(
            *(part.reshape(len(rows), *shape) for part, shape in zip(parts, shapes, strict=True))
        )

    # Before the first step

    def build(self) -> Dman:
        network = Dman(self.config, self.data.shape)
        self.network = network
        rows = self.data.annotated("train")
        network.standardize_regions.fit(
            self.regions.array, self.photos[rows], most=PHOTOS_TO_STANDARDIZE_BY
        )
        if network.reads_summary:
            summaries = self._summaries(spaced(rows, MOST_ROWS_IN_MEMORY))
            network.standardize_summary.fit(summaries.numpy(), np.arange(len(summaries)))
        if self.data.shape.meaning_width:
            meanings = torch.tensor(self.data.features["meanings"]).float()
            network.meanings = F.normalize(meanings - meanings.mean(0))

        def tagged(split: str, most: int) -> Sample:
            rows = spaced(self.data.tagged(split), most)
            summaries = torch.zeros(0, self.data.shape.summary_width)
            if len(rows):
                summaries = network.standardize_summary(self._summaries(rows))
            return summaries, torch.from_numpy(self.data.tag_flags(rows))

        if isinstance(network.embedder, SharpEmbedder):
            network.embedder.start_from(*tagged("train", MOST_ROWS_IN_MEMORY))
        elif isinstance(network.embedder, LinearEmbedder):
            train = tagged("train", MOST_ROWS_IN_MEMORY)
            network.embedder.fit(train, tagged("valid", MOST_VALID_ROWS))
        return network

    @cached_property
    def link_trial(self) -> LinkTrial | None:
        """It follows from the data, so a resumed run finds the same. All ranks must ask at once."""
        config = self.config
        uses_links = self.iterates and (config.link_weight or config.neighbour_tags)
        if not (config.weigh_links and uses_links and self.data.links.linked.any()):
            return None
        trial = try_links(config, self.data, self._summaries) if self.ranks.rank == 0 else None
        return self.ranks.agree(trial)

    @cached_property
    def link_use(self) -> LinkUse:
        links = self.data.links
        loss_weight = self.config.link_weight
        borrowing_weight = self.config.neighbour_tags
        if self.link_trial and not self.link_trial.keeps_link_loss:
            # Not even the batches follow the links, so the run is the one without any.
            links = Links.of(Ragged.of([]), links.linked)
            loss_weight = 0.0
        if self.link_trial and not self.link_trial.keeps_borrowing:
            borrowing_weight = 0.0
        return LinkUse(links, loss_weight, TagBorrowing(self.data, borrowing_weight))

    def findings(self, network: Dman) -> dict[str, Finding]:
        return {"links": self.link_trial.finding()} if self.link_trial else {}

    # Training

    def one_pass(self, rng: np.random.Generator, batch_size: int) -> list[Step]:
        """Over the tagged rows."""
        anchors, partners = self.link_use.links.pair_up(self.data.tagged("train"), rng)
        cuts = (slice(start, start + batch_size) for start in range(0, len(anchors), batch_size))
        return [Step(anchors[cut], partners[cut], int(rng.integers(2**62))) for cut in cuts]

    def _untagged_anchors(self) -> np.ndarray:
        """The untagged training rows that have labels or links to teach."""
        rows = self.splits["train"]
        teaches = np.zeros(len(rows), bool)
        if self.config.classifier == "full":
            teaches |= self.data.labels.lengths[rows] > 0
        if self.link_use.loss_weight:
            teaches |= self.link_use.links.linked[rows]
        return rows[teaches & (self.data.tags.lengths[rows] == 0)]

    def batches(self, epoch: int) -> list[Step]:
        """The steps that the tagged rows alone would take, with the untagged ones added to them.
        Shuffled in among them, those would leave the tags many more steps of a few rows each, and
        the noise of such steps makes the tags worse."""
        steps = super().batches(epoch)
        untagged = self._untagged_anchors()
        if not len(untagged):
            return steps
        batch_size = self.config.batch_size
        rng = np.random.default_rng([self.config.seed, epoch, 1])
        while len(untagged) > len(steps) * MOST_UNTAGGED_BATCHES * batch_size:
            steps += self.one_pass(rng, batch_size)

        # Where a small table is repeated within the epoch, its untagged rows are repeated too.
        larger_part = max(len(untagged), len(self.data.tagged("train")))
        steps_in_pass = min(math.ceil(larger_part / batch_size), len(steps))
        additions: list[np.ndarray] = []
        while len(additions) < len(steps):
            anchors_and_partners = np.stack(self.link_use.links.pair_up(untagged, rng))
            additions += np.array_split(anchors_and_partners, steps_in_pass, axis=1)
        return [
            Step(np.append(step.anchors, anchors), np.append(step.partners, partners), step.seed)
            for step, (anchors, partners) in zip(steps, additions, strict=False)
        ]

    def _tag_losses(self, logits: Tensor, targets: np.ndarray) -> Tensor:
        """[B]: summed over tags, and averaged over the views that are trained."""
        logits = logits[:, : self.network.embedder.trained_views]
        errors = F.binary_cross_entropy_with_logits(
            logits,
            send(targets, self.device)[:, None].expand_as(logits),
            pos_weight=logits.new_full((1,), self.config.positive_weight),
            reduction="none",
        )
        return errors.sum(2).mean(1)

    def _label_losses(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        """[B]: 0 for a row without labels."""
        truth = send(self.data.label_flags(rows), self.device)[:, None].expand_as(logits)
        labelled = truth.amax(2, keepdim=True)
        errors = F.binary_cross_entropy_with_logits(logits, truth, labelled, reduction="none")
        return errors.mean((1, 2))

    def loss(self, network: Network, batch: Step) -> Tensor:
        config = self.config
        links, link_weight, borrowing = self.link_use
        rng = np.random.default_rng(batch.seed)
        count = len(batch.anchors)
        partners = batch.partners if link_weight else np.full(count, NOBODY)
        triplets = Triplets.draw(batch.anchors, partners, links, config.negatives, rng)
        targets = borrowing.targets(batch.anchors, rng)
        # The tag loss is a mean over the tagged anchors, however many others stand among them.
        tagged = self.data.tags.take(batch.anchors).lengths > 0
        tag_weights = (config.tag_weight * tagged * count / max(tagged.sum(), 1)).astype(np.float32)

        def embeddings_and_losses(places: np.ndarray) -> Tensor:
            """All that ranks exchange: each photo's embedding, and its own loss in a last column.
            A photo past the anchors takes any anchor's targets, since its loss is not counted."""
            rows = triplets.photos[places]
            anchors = places % count
            logits = self._run(network, rows)
            weights = send(tag_weights[anchors], self.device)
            losses = weights * self._tag_losses(logits.tags, targets[anchors])
            if isinstance(self.network.classifier, FullClassifier):
                losses = losses + self._label_losses(logits.labels, rows)
            return torch.cat([logits.embedding, losses[:, None]], 1)

        exchanged = self.ranks.forward(embeddings_and_losses, np.arange(len(triplets.photos)))
        embeddings = exchanged[:, :-1]
        own_losses = exchanged[:count, -1]
        hinge = link_loss(embeddings, send(triplets.rows, self.device), config.margin)
        return link_weight * hinge + own_losses.mean()

    # Scoring

    def _link_scores(self, network: Dman, split: str) -> Scores:
        pairs = self.data.held_out[split]
        if not can_score_links(pairs):
            return {}
        rows, ends = np.unique(pairs, return_inverse=True)
        embeddings = self._infer(network, rows).embedding.numpy()
        aucs = pair_aucs(pairs, embeddings[ends[:, 0]], embeddings[ends[:, 1]])
        return {"link_auc": float(aucs.mean())}

    @torch.no_grad()
    def validate(self, network: Dman) -> Scores:
        scores = self._link_scores(network, "valid") if self.config.metric == "link_auc" else {}
        rows = self.data.annotated("valid")
        if not len(rows):
            return scores
        _, tags, labels = network.outcome(self._infer(network, rows))
        if isinstance(network.classifier, EmbeddingClassifier):
            labels = labels[:, :0]  # it is not trained yet
        truth = self.data.truth(rows)
        return photo_scores(truth, tags.numpy(), labels.numpy(), choosing=True) | scores

    @torch.no_grad()
    def evaluate(self, network: Dman, split: str) -> tuple[Scores, Outputs]:
        rows = self.splits[split]
        embedding, tags, labels = network.outcome(self._infer(network, rows))
        distances = network.embedder.distances(embedding, tags)
        scores = photo_scores(
            self.data.truth(rows),
            tags.numpy(),
            labels.numpy(),
            distances.numpy(),
            choosing=split == "valid",
        )
        scores |= self._link_scores(network, split)
        if self.data.shape.labels:
            return scores, {"labels": labels.numpy()}
        return scores, {"tags": tags[:, :COMMON_TAGS].numpy()}

    # After the best epoch

    def finish(self, network: Dman) -> None:
        if isinstance(network.classifier, EmbeddingClassifier):
            self._fit_classifier(network, network.classifier)
        if self.config.calibrate:
            self._calibrate(network)

    def _fit_classifier(self, network: Dman, classifier: EmbeddingClassifier) -> None:
        def labelled(split: str, most: int) -> tuple[Tensor, Tensor]:
            rows = spaced(self.data.labelled(split), most)
            embeddings = torch.zeros(0, network.embedder.width)
            if len(rows):
                embeddings = self._infer(network, rows).embedding
            return embeddings, torch.from_numpy(self.data.label_flags(rows))

        train = labelled("train", MOST_ROWS_IN_MEMORY)
        valid = labelled("valid", MOST_VALID_ROWS)
        torch.manual_seed(self.config.seed)
        classifier.fit(train, valid)

    def _calibrate(self, network: Dman) -> None:
        tagged = spaced(self.data.tagged("valid"), MOST_VALID_ROWS)
        labelled = spaced(self.data.labelled("valid"), MOST_VALID_ROWS)
        rows = np.union1d(tagged, labelled)
        if not len(rows):
            return
        with torch.no_grad():
            logits = network.with_labels(self._infer(network, rows))
        if len(tagged):
            views = logits.tags[np.searchsorted(rows, tagged)]
            truth = torch.from_numpy(self.data.tag_flags(tagged))
            network.tag_mix.copy_(calibrated(views, truth, network.tag_mix))
        if len(labelled) and network.classifier:
            views = logits.labels[np.searchsorted(rows, labelled)]
            truth = torch.from_numpy(self.data.label_flags(labelled))
            network.label_mix.copy_(calibrated(views, truth, network.label_mix))
