"""Cross-validating a linear model with and without a scale, before the network trains.

A small table has too few validation rows to show whether its numbers are a scale. Ridge regression
can validate on all of its rows, each held out in turn, for the price of one matrix inverse.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.data import PHOTOS, Reviews

MOST_ROWS = 1000  # the inverse costs the cube of this
MOST_TERMS = 2000  # the commonest
RIDGE = 1.0  # beside vectors whose parts are each about 1 long
LEAST_SPREAD = 1e-3  # keeps a constant feature from exploding
BIAS_PENALTY = 0.05  # keeps the bias of a class without rows finite
FITTING_STEPS = 30


def held_out_losses(
    reviews: Reviews, rows: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss with a logit for each class, and with one score along the classes."""
    truth = torch.from_numpy(labels)
    by_class = _held_out_predictions(_vectors(reviews, rows), F.one_hot(truth, classes).double())
    # Ridge regression is linear in its target, so this is its prediction of the class's place.
    places = torch.linspace(-1, 1, classes, dtype=torch.float64)
    score = by_class @ places
    return _losses(by_class, truth), _losses(score[:, None] * places, truth)


def _vectors(reviews: Reviews, rows: np.ndarray) -> Tensor:
    """Each review's terms, its mean sentence and its mean photo."""
    sentences = reviews.sentences.take(rows)
    parts = [_tf_idf(reviews.terms, sentences)]
    for name, features in reviews.features.items():
        lists = reviews.photos.take(rows) if name == PHOTOS else sentences
        sums = np.stack([features[lists[row]].sum(0, np.float32) for row in range(len(rows))])
        means = torch.from_numpy(sums) / torch.from_numpy(lists.lengths).clamp(min=1)[:, None]
        standard = (means - means.mean(0)) / (means.std(0) + LEAST_SPREAD)
        parts.append(standard / standard.shape[1] ** 0.5)
    return torch.cat(parts, 1)


def _tf_idf(terms_of_sentence: Ragged, sentences: Ragged) -> Tensor:
    terms = terms_of_sentence.take(sentences.values)
    review_of_term = sentences.owners[terms.owners]
    commonest = np.argsort(-np.bincount(terms.values), kind="stable")[:MOST_TERMS]
    commonest.sort()
    kept = np.isin(terms.values, commonest)
    present = np.zeros((len(sentences), len(commonest)), np.float32)
    present[review_of_term[kept], np.searchsorted(commonest, terms.values[kept])] = 1
    idf = 1 + np.log((1 + len(sentences)) / (1 + present.sum(0)))
    return F.normalize(torch.from_numpy(present * idf))


def _held_out_predictions(vectors: Tensor, targets: Tensor) -> Tensor:
    """For each row, what ridge regression on all the others predicts, less the mean target."""
    vectors = vectors - vectors.mean(0)
    targets = targets - targets.mean(0)
    kernel = (vectors @ vectors.T).double() + 1  # the 1 stands for an intercept
    inverse = torch.linalg.inv(kernel + RIDGE * torch.eye(len(kernel)))
    residuals = inverse @ targets / inverse.diagonal()[:, None]
    return targets - residuals


@torch.enable_grad()
def _losses(predictions: Tensor, truth: Tensor) -> Tensor:
    """Each row's cross-entropy, once a positive slope and the classes' biases have made logits."""
    predictions = predictions / (predictions.std() + LEAST_SPREAD)
    slope = predictions.new_zeros(1, requires_grad=True)
    biases = predictions.new_zeros(predictions.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [slope, biases], max_iter=FITTING_STEPS, line_search_fn="strong_wolfe"
    )

    def by_row() -> Tensor:
        return F.cross_entropy(F.softplus(slope) * predictions + biases, truth, reduction="none")

    def objective() -> Tensor:
        optimizer.zero_grad()
        mean = (by_row().sum() + BIAS_PENALTY * biases.square().sum()) / len(truth)
        mean.backward()
        return mean.detach()

    optimizer.step(objective)
    return by_row().detach()
