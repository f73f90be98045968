"""VistaNet's control: logistic regression on the very features that the model is given."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

from vistaray.models.metrics import Scores
from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.task import VistaNetTask, review_scores


def _matrix(lists: Ragged, columns: int) -> sparse.csr_array:
    return sparse.csr_array(
        (np.ones(len(lists.values), np.float32), lists.values, lists.offsets), (len(lists), columns)
    )


def plain_scores(task: VistaNetTask) -> dict[str, Scores]:
    """On TF-IDF of the terms, the mean sentence and the mean photo; C is chosen on validation."""
    data = task.data
    inputs, train = data.inputs, data.splits["train"]
    counts = _matrix(inputs.sentences, len(inputs.terms)) @ _matrix(
        inputs.terms, inputs.terms.values.max(initial=0) + 1
    )
    blocks = [TfidfTransformer(sublinear_tf=True).fit(counts[train]).transform(counts)]
    for name, features in inputs.features.items():
        lists = inputs.photos if name == "photos" else inputs.sentences
        mean = (
            _matrix(lists, len(features))
            @ features.astype(np.float32)
            / np.maximum(lists.lengths, 1)[:, None]
        )
        blocks.append(
            (mean - mean[train].mean(0)) / (mean[train].std(0) + 1e-3) / mean.shape[1] ** 0.5
        )
    x = sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")

    def scores(model: LogisticRegression, split: str) -> Scores:
        rows = data.splits[split]
        return (
            review_scores(data.labels[rows], model.predict_proba(x[rows]), data.groups[rows])
            if len(rows)
            else {}
        )

    fitted = (
        LogisticRegression(C=c, max_iter=300).fit(x[train], data.labels[train])
        for c in (0.1, 0.3, 1, 3, 10, 30)
    )
    best = min(fitted, key=lambda model: scores(model, "valid")["loss"])
    return {split: scores(best, split) for split in ("valid", "test")}
