"""Scores, as fractions. None depends on the order of the rows."""

import numpy as np

Scores = dict[str, float]
THRESHOLD = 0.5  # above which a label counts as given, as in the DMAN paper
LEAST_LIKELIHOOD = 1e-12  # keeps the loss finite where the true class got no chance at all


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """[true class, predicted class] counts."""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.maximum(bottom, 1)


def class_scores(truth: np.ndarray, probabilities: np.ndarray) -> Scores:
    """A class in `truth` past the last column is one the model lacks, so it is always missed."""
    predicted = probabilities.argmax(1)
    counts = confusion(truth, predicted, max(probabilities.shape[1], truth.max() + 1))
    support = counts.sum(0) + counts.sum(1)
    known = np.flatnonzero(truth < probabilities.shape[1])
    likelihood = np.zeros(len(truth))
    likelihood[known] = probabilities[known, truth[known]]
    return {
        "accuracy": float((predicted == truth).mean()),
        "macro_f1": float(_ratio(2 * counts.diagonal(), support)[support > 0].mean()),
        "loss": float(-np.log(np.maximum(likelihood, LEAST_LIKELIHOOD)).mean()),
        "calibration_error": calibration_error(probabilities.max(1), predicted == truth),
    }


def calibration_error(confidence: np.ndarray, correct: np.ndarray, bins: int = 10) -> float:
    """Expected gap between confidence and accuracy, over bins of equal width."""
    which = np.minimum((confidence * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(which, confidence - correct)).sum() / len(confidence))


def average_precisions(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Average precision of each column; NaN where it has no positive. Ties share one threshold.

    A column of `truth` past the last of `scores` is a label that the model lacks, and scores 0.
    """
    result = np.where(truth.any(0), 0.0, np.nan)
    for column in np.flatnonzero(truth[:, : scores.shape[1]].any(0)):
        everything = np.sort(scores[:, column])
        positives = np.sort(scores[truth[:, column] > 0, column])
        # With each positive's score as the threshold:
        retrieved = len(everything) - np.searchsorted(everything, positives)
        hits = len(positives) - np.searchsorted(positives, positives)
        result[column] = (hits / retrieved).mean()
    return result


def mean_average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    return float(np.nanmean(average_precisions(truth, scores))) if truth.any() else 0.0


class ResampledMap:
    """`mean_average_precision` of many samples of the same rows, which are ranked only once."""

    def __init__(self, truth: np.ndarray, scores: np.ndarray) -> None:
        self.row_count = len(truth)
        self.lacking = truth[:, scores.shape[1] :]  # the columns that the model has no score for
        scored = np.flatnonzero(truth[:, : scores.shape[1]].any(0))
        scores = scores[:, scored].T
        # [columns, rows], with each column's best row first.
        self.ranking = np.argsort(-scores, axis=1)
        self.relevant = np.take_along_axis(truth[:, scored].T > 0, self.ranking, 1)
        # Each positive's column and rank, and the last rank that ties with it.
        self.columns, self.ranks = np.nonzero(self.relevant)
        self.last_tied = np.empty_like(self.ranks)
        for column, rising in enumerate(np.sort(-scores, axis=1)):
            here = self.columns == column
            self.last_tied[here] = np.searchsorted(rising, rising[self.ranks[here]], "right") - 1

    def __call__(self, sample: np.ndarray) -> float:
        """`sample` holds places of rows, with repeats."""
        repeats = np.bincount(sample, minlength=self.row_count).astype(np.int32)
        ranked = repeats[self.ranking]
        retrieved = ranked.cumsum(1, np.int32)[self.columns, self.last_tied]
        hits = (ranked * self.relevant).cumsum(1, np.int32)[self.columns, self.last_tied]
        weights = ranked[self.columns, self.ranks]
        precision_sums = np.bincount(self.columns, weights * _ratio(hits, retrieved))
        positives = np.bincount(self.columns, weights)
        columns = np.count_nonzero(positives) + np.count_nonzero(repeats @ self.lacking)
        return float(_ratio(precision_sums, positives).sum() / max(columns, 1))


def label_scores(truth: np.ndarray, probabilities: np.ndarray) -> Scores:
    """The DMAN paper's seven classification scores, and the calibration error. A column of `truth`
    past the last of `probabilities` is a label that the model lacks, so it is always missed."""
    known = probabilities.shape[1]
    chosen = np.zeros(truth.shape, bool)
    chosen[:, :known] = probabilities > THRESHOLD
    hits = (chosen * truth).sum(0)
    said = chosen.sum(0)
    real = truth.sum(0)
    fractions = {"precision": (hits, said), "recall": (hits, real), "f1": (2 * hits, said + real)}

    scores = {"map": mean_average_precision(truth, probabilities)}
    for name, (top, bottom) in fractions.items():
        scores[f"micro_{name}"] = float(_ratio(top.sum(), bottom.sum()))
        scores[f"macro_{name}"] = float(_ratio(top, bottom)[real > 0].mean())
    scores["calibration_error"] = calibration_error(probabilities.ravel(), truth[:, :known].ravel())
    return scores


def precision_at(k: int, relevant: np.ndarray, scores: np.ndarray) -> float:
    """Share of relevant rows in each column's top `k`, averaged over columns (the queries). Rows
    that tie for the last places share them. There must be at least `k` rows."""
    last_score = np.sort(scores, axis=0)[-k]
    above = scores > last_score
    tied = scores == last_score
    places_left = k - above.sum(0)
    hits = (relevant * above).sum(0) + places_left * (relevant * tied).sum(0) / tied.sum(0)
    return float(hits.mean() / k)


def shares_outscored(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """The share of the negatives that each positive outscores; a tie counts half. Their mean is
    the area under the ROC curve."""
    ranked = np.sort(negative)
    below = np.searchsorted(ranked, positive)
    below_or_tied = np.searchsorted(ranked, positive, side="right")
    return (below + below_or_tied) / (2 * len(ranked))
