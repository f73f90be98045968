"""Scores, as fractions. Vectorised, because tag mAP covers a thousand columns every epoch."""

import numpy as np

Scores = dict[str, float]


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
        "loss": float(-np.log(np.maximum(likelihood, 1e-12)).mean()),
        "calibration_error": calibration_error(probabilities.max(1), predicted == truth),
    }


def calibration_error(confidence: np.ndarray, correct: np.ndarray, bins: int = 10) -> float:
    """Expected gap between confidence and accuracy, over bins of equal width."""
    which = np.minimum((confidence * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(which, confidence - correct)).sum() / len(confidence))


def average_precisions(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Average precision of each column; NaN where it has no positive. Ties share one threshold."""
    result = np.full(truth.shape[1], np.nan)
    for column in np.flatnonzero(truth.any(0)):
        ranked = np.sort(scores[:, column])
        hits = np.sort(scores[truth[:, column] > 0, column])
        retrieved = len(ranked) - np.searchsorted(ranked, hits)
        result[column] = ((len(hits) - np.searchsorted(hits, hits)) / retrieved).mean()
    return result


def mean_average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    return float(np.nanmean(average_precisions(truth, scores))) if truth.any() else 0.0


def label_scores(truth: np.ndarray, probabilities: np.ndarray) -> Scores:
    """The DMAN paper's seven classification scores, at its threshold of 0.5."""
    chosen = probabilities > 0.5
    hits, said, real = (chosen * truth).sum(0), chosen.sum(0), truth.sum(0)
    scores = {"map": mean_average_precision(truth, probabilities)}
    for name, top, bottom in (
        ("precision", hits, said),
        ("recall", hits, real),
        ("f1", 2 * hits, said + real),
    ):
        scores[f"micro_{name}"] = float(_ratio(top.sum(), bottom.sum()))
        scores[f"macro_{name}"] = float(_ratio(top, bottom)[real > 0].mean())
    return scores | {"calibration_error": calibration_error(probabilities.ravel(), truth.ravel())}


def precision_at(k: int, relevant: np.ndarray, scores: np.ndarray) -> float:
    """Share of relevant rows in each column's top `k`, averaged over columns (the queries)."""
    top = np.argsort(-scores, axis=0, kind="stable")[:k]
    return float(np.take_along_axis(relevant, top, axis=0).mean())


def auc(positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive outscores a negative; a tie counts half."""
    ranked = np.sort(negative)
    below = np.searchsorted(ranked, positive) + np.searchsorted(ranked, positive, side="right")
    return float(below.mean() / (2 * len(ranked)))
