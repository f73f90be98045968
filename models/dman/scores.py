"""DMAN's scores, from its outputs.

A name that starts with `tag_` is judged by the rows' tags, `link_auc` by their links, and any other
by their labels. A score counts only the rows that have what it is judged by, and is left out if
those are too few.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vistaray.models.metrics import (
    Scores,
    label_scores,
    mean_average_precision,
    precision_at,
    shares_outscored,
)
from vistaray.models.vectors import unit

DEPTHS = (10, 50)  # the k of precision at k
COMMON_TAGS = 20  # so many are the queries of `tag_p_at_k`
FEWEST_PAIRS = 10  # for `link_auc`


@dataclass(frozen=True)
class Truth:
    """What people said of some rows, as [rows, names] flags."""

    tag_names: Sequence[str]  # the model's, commonest first
    tags: np.ndarray
    label_names: Sequence[str]  # the model's, and then any that training never saw
    labels: np.ndarray

    @property
    def tagged(self) -> np.ndarray:
        return self.tags.sum(1) > 0

    @property
    def labelled(self) -> np.ndarray:
        return self.labels.sum(1) > 0

    def label_queries(self) -> tuple[list[int], list[int]]:
        """The paper's queries: labels that are also tags. Their numbers as each."""
        tag_numbers = {name.casefold(): number for number, name in enumerate(self.tag_names)}
        labels = [
            number
            for number, name in enumerate(self.label_names)
            if name.casefold() in tag_numbers and self.labels[:, number].any()
        ]
        return labels, [tag_numbers[self.label_names[number].casefold()] for number in labels]


def photo_scores(
    truth: Truth,
    tags: np.ndarray,
    labels: np.ndarray,
    distances: np.ndarray | None = None,
    choosing: bool = False,
) -> Scores:
    """From the probabilities of tags and labels, and the distances to the tags' queries. For
    `choosing` an epoch or a trial some score is needed, so mAP is then given even for one row."""
    scores: Scores = {}
    tagged = truth.tagged
    labelled = truth.labelled
    if labelled.any() and labels.shape[1]:
        scores |= label_scores(truth.labels[labelled], labels[labelled])
    if tagged.any():
        scores["tag_map"] = mean_average_precision(truth.tags[tagged], tags[tagged])
    for name, rows in (("map", labelled), ("tag_map", tagged)):
        if rows.sum() == 1 and not choosing:  # it is 1, whatever the model says
            scores.pop(name, None)

    def search(prefix: str, rows: np.ndarray, relevant: np.ndarray, queries: list[int]) -> None:
        # With no more than k rows, all are among the first k, however they are ranked.
        for k in (k for k in DEPTHS if queries and rows.sum() > k):
            name = f"{prefix}p_at_{k}"
            scores[name] = precision_at(k, relevant[rows], tags[:, queries][rows])
            if distances is not None:
                nearness = -distances[:, queries][rows]
                scores[f"{name}_distance"] = precision_at(k, relevant[rows], nearness)

    asked_labels, their_tags = truth.label_queries()
    search("", labelled, truth.labels[:, asked_labels], their_tags)
    common_tags = list(range(min(COMMON_TAGS, len(truth.tag_names))))
    search("tag_", tagged, truth.tags[:, common_tags], common_tags)
    return scores


def can_score_links(pairs: np.ndarray) -> bool:
    return len(pairs) >= FEWEST_PAIRS


def pair_aucs(pairs: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """For each of the [n, 2] linked `pairs`, how often its photos are more alike than these photos
    paired at random. `firsts` and `seconds` embed the two ends; the first ends all differ."""
    similarity = unit(firsts) @ unit(seconds).T
    is_itself = pairs[:, :1] == pairs[:, 1]
    at_random = ~np.eye(len(pairs), dtype=bool) & ~is_itself
    return shares_outscored(similarity.diagonal(), similarity[at_random])
