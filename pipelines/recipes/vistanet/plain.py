"""VistaNet's control: logistic regression on the very features that the model is given."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

from vistaray.models.metrics import Scores
from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.data import PHOTOS, Reviews
from vistaray.models.vistanet.task import VistaNetTask, review_scores

REGULARISERS = (0.1, 0.3, 1, 3, 10, 30)  # scikit-learn's C
LEAST_SPREAD = 1e-3  # keeps a feature that is constant in training from exploding


def _counts(lists: Ragged, columns: int) -> sparse.csr_array:
    """[lists, columns]: how often each list holds each value."""
    ones = np.ones(len(lists.values), np.float32)
    return sparse.csr_array((ones, lists.values, lists.offsets), (len(lists), columns))


def _review_vectors(inputs: Reviews, train: np.ndarray) -> sparse.csr_array:
    """TF-IDF of the terms, the mean sentence and the mean photo, each about 1 long."""
    sentence_counts = _counts(inputs.sentences, len(inputs.terms))
    term_counts = sentence_counts @ _counts(inputs.terms, inputs.terms.values.max(initial=0) + 1)
    tf_idf = TfidfTransformer(sublinear_tf=True).fit(term_counts[train])
    blocks = [tf_idf.transform(term_counts)]
    for name, features in inputs.features.items():
        lists = inputs.photos if name == PHOTOS else inputs.sentences
        sums = _counts(lists, len(features)) @ features.astype(np.float32)
        means = sums / np.maximum(lists.lengths, 1)[:, None]
        standard = (means - means[train].mean(0)) / (means[train].std(0) + LEAST_SPREAD)
        blocks.append(standard / standard.shape[1] ** 0.5)
    return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")


def plain_scores(task: VistaNetTask) -> dict[str, Scores]:
    """The regulariser is chosen on validation."""
    data = task.data
    train = data.splits["train"]
    x = _review_vectors(data.inputs, train)

    def scores(model: LogisticRegression, split: str) -> Scores:
        rows = data.splits[split]
        if not len(rows):
            return {}
        return review_scores(data.labels[rows], model.predict_proba(x[rows]), data.groups[rows])

    fitted = (
        LogisticRegression(C=c, max_iter=300).fit(x[train], data.labels[train])
        for c in REGULARISERS
    )
    best = min(fitted, key=lambda model: scores(model, "valid")["loss"])
    return {split: scores(best, split) for split in ("valid", "test")}
