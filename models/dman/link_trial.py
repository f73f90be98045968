"""Whether a table's links deserve to be trained on.

Links have two uses, and each is tried before training, with ridge regression on the photos'
summaries standing in for the network. That takes seconds where a second training would double the
time, and it has no seed whose luck could pass for a gain.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vistaray.models.dman.baselines import ridge_weights
from vistaray.models.dman.borrowing import DRAWS, TagBorrowing
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.data import MOST_ROWS_IN_MEMORY, MOST_VALID_ROWS, SocialPhotos
from vistaray.models.dman.links import Links
from vistaray.models.dman.scores import can_score_links, pair_aucs
from vistaray.models.dman.sharp import RIDGE_STRENGTH
from vistaray.models.layers import Standardize
from vistaray.models.sampling import spaced
from vistaray.models.task import Finding

STANDARD_ERRORS = 2  # that a result must clear its bar by; luck does so about once in forty
FEWEST_ROWS = 10  # a standard error from fewer means little
# The network can learn any links by heart. Where the pixels say little about them, that is all
# it does, and it spoils the embedding. Loose albums score about 0.6, and shared subjects 0.8.
LEAST_LINK_AUC = 0.65
MOST_LINKED_ROWS = 5000  # to fit on; each brings its neighbours' summaries with it
MOST_PAIRS = 500
SPARE_ONE_IN = 4  # of the linked training rows stand in, if too few links are held out

Summaries = Callable[[np.ndarray], Tensor]  # of some rows' photos


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Estimate":
        return cls(float(values.mean()), float(values.std(ddof=1) / len(values) ** 0.5))

    def clears(self, bar: float) -> bool:
        return self.mean - STANDARD_ERRORS * self.error > bar

    @property
    def margin(self) -> str:
        return f"± {STANDARD_ERRORS * self.error:.3f}"


@dataclass(frozen=True)
class LinkTrial:
    """A measure is None if the settings do not ask for that use, or the rows were too few."""

    link_auc: Estimate | None = None  # on held-out links, after learning from the others
    untrained_link_auc: float | None = None  # of the summaries themselves
    tag_gain: Estimate | None = None  # see `_rank_gains`

    @property
    def keeps_link_loss(self) -> bool:
        return self.link_auc is not None and self.link_auc.clears(LEAST_LINK_AUC)

    @property
    def keeps_borrowing(self) -> bool:
        return self.tag_gain is not None and self.tag_gain.clears(0)

    def finding(self) -> Finding:
        helped = self.keeps_borrowing
        facts = {"link_loss": self.keeps_link_loss, "borrowed_tags": self.keeps_borrowing}
        measures: dict[str, float] = {}
        details = []
        if self.link_auc and self.untrained_link_auc is not None:
            helped |= self.keeps_link_loss and self.link_auc.mean > self.untrained_link_auc
            measures["trial_link_auc"] = self.link_auc.mean
            measures["untrained_link_auc"] = self.untrained_link_auc
            details.append(
                f"it recognised held-out links with an AUC of {self.link_auc.mean:.3f} "
                f"{self.link_auc.margin} ({self.untrained_link_auc:.3f} untrained; "
                f"the low end must pass {LEAST_LINK_AUC})"
            )
        if self.tag_gain:
            measures["trial_tag_gain"] = self.tag_gain.mean
            details.append(
                f"borrowed tags changed its ranking by {self.tag_gain.mean:+.3f} "
                f"{self.tag_gain.margin}"
            )

        uses = {
            (True, True): "train the embedding and lend tags",
            (True, False): "train the embedding, but lend no tags",
            (False, True): "lend tags, but do not train the embedding",
            (False, False): "were left out",
        }[self.keeps_link_loss, self.keeps_borrowing]
        if not details:
            summary = "Links were left out: there are too few rows to show that they help."
        else:
            verdict = "helped" if helped else "did not help"
            summary = (
                f"Links {verdict} a linear model on held-out rows: {', and '.join(details)}. "
                f"They {uses}."
            )
        return Finding(summary, {"helped": helped} | facts | measures)


def try_links(config: DmanConfig, data: SocialPhotos, summaries: Summaries) -> LinkTrial:
    rng = np.random.default_rng(0)  # not the run's seed: every seed gets the same verdict
    link_auc = None
    untrained = None
    if config.link_weight:
        links, pairs = _links_and_pairs(data, rng)
        if can_score_links(pairs) and links.linked.any():
            link_auc, untrained = _try_link_loss(links, pairs, summaries, rng)

    tag_gain = None
    borrowing = TagBorrowing(data, config.neighbour_tags)
    if borrowing.possible:
        tag_gain = _try_borrowing(data, borrowing, summaries, rng)
    return LinkTrial(link_auc, untrained, tag_gain)


def _standardized(summaries: Summaries, rows: np.ndarray) -> tuple[Tensor, Summaries]:
    """These rows' standardised summaries, and a function that gives others' on the same scale."""
    raw = summaries(rows)
    standardize = Standardize(raw.shape[1])
    standardize.fit(raw.numpy(), np.arange(len(rows)))
    return standardize(raw), lambda others: standardize(summaries(others))


def _links_and_pairs(data: SocialPhotos, rng: np.random.Generator) -> tuple[Links, np.ndarray]:
    """The links to learn from, and other linked pairs to be judged on."""
    if can_score_links(data.held_out["valid"]):
        return data.links, data.held_out["valid"]
    linked = data.links.linked
    spared = rng.permutation(np.flatnonzero(linked))[::SPARE_ONE_IN][:MOST_PAIRS]
    pairs = np.stack([spared, data.links.neighbours(spared, rng)], 1)
    linked[spared] = False
    return Links.of(data.links.members, linked), pairs


def _try_link_loss(
    links: Links, pairs: np.ndarray, summaries: Summaries, rng: np.random.Generator
) -> tuple[Estimate, float]:
    """The stand-in embeds a photo as what it expects the photo's neighbours to look like."""
    rows = spaced(np.flatnonzero(links.linked), MOST_LINKED_ROWS)
    inputs, summaries = _standardized(summaries, rows)
    drawn = links.neighbours(np.tile(rows, DRAWS), rng)
    distinct, places = np.unique(drawn, return_inverse=True)
    neighbours = summaries(distinct)[places].unflatten(0, (DRAWS, len(rows)))
    weights = ridge_weights(inputs, neighbours.mean(0), RIDGE_STRENGTH)

    firsts = summaries(pairs[:, 0])
    seconds = summaries(pairs[:, 1])
    trained = pair_aucs(pairs, (firsts @ weights).numpy(), (seconds @ weights).numpy())
    untrained = pair_aucs(pairs, firsts.numpy(), seconds.numpy())
    return Estimate.of(trained), float(untrained.mean())


def _try_borrowing(
    data: SocialPhotos, borrowing: TagBorrowing, summaries: Summaries, rng: np.random.Generator
) -> Estimate | None:
    """Validation rows are judged by their tags and by their labels that are also tags. The labels
    matter, since a tag that was rightly borrowed is often one that validation rows lack too."""
    valid = spaced(data.annotated("valid"), MOST_VALID_ROWS)
    truth = data.truth(valid)
    asked_labels, their_tags = truth.label_queries()
    relevant = truth.labels[:, asked_labels]
    judged = truth.tagged | relevant.any(1)
    if judged.sum() < FEWEST_ROWS:
        return None

    rows = spaced(data.tagged("train"), MOST_ROWS_IN_MEMORY)
    inputs, summaries = _standardized(summaries, rows)
    valid_inputs = summaries(valid)

    def tag_scores(targets: np.ndarray) -> np.ndarray:
        centred = torch.from_numpy(targets - targets.mean(0))
        return (valid_inputs @ ridge_weights(inputs, centred, RIDGE_STRENGTH)).numpy()

    before = tag_scores(data.tag_flags(rows))
    after = tag_scores(borrowing.targets(rows, rng))
    by_tags = _rank_gains(truth.tags, before, after, truth.tagged)
    by_labels = _rank_gains(relevant, before[:, their_tags], after[:, their_tags], truth.labelled)
    return Estimate.of((by_tags + by_labels)[judged])


def _rank_gains(
    relevant: np.ndarray, before: np.ndarray, after: np.ndarray, counted: np.ndarray
) -> np.ndarray:
    """For each row, the share of the counted rows that it overtakes, on average, in the searches
    that should find it. Unlike mAP this is a mean over rows, so its error is known."""

    def ranks(scores: np.ndarray) -> np.ndarray:
        return scores[counted].argsort(0).argsort(0) / max(counted.sum(), 1)

    gains = np.zeros(len(relevant))
    relevant = relevant[counted]
    overtaken = ranks(after) - ranks(before)
    gains[counted] = (relevant * overtaken).sum(1) / np.maximum(relevant.sum(1), 1)
    return gains
