"""The default presets over three seeds, beside simple baselines on the same rows.

Baselines choose their regulariser or epoch on `valid`. Intervals are 95%, from 1,000 paired
bootstrap samples of the test rows.
"""

import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import Setting, side
from vistaray.jobs.options import request_of
from vistaray.models.config import MINILM
from vistaray.models.devices import CPU
from vistaray.models.dman.network import Dman, Outcome
from vistaray.models.dman.task import DmanTask
from vistaray.models.encoders.text import TextEncoder, download_text_encoder
from vistaray.models.metrics import class_scores, mean_average_precision, precision_at
from vistaray.models.ranks import Ranks
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.registry.models import find_version, load_bundle
from vistaray.pipelines.registry.tracking import Tracker
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch

SEEDS = (0, 1, 2)


def _compare(
    title: str,
    score: Callable[[np.ndarray, np.ndarray], float],
    truth: np.ndarray,
    ours: list[np.ndarray],
    plain: list[np.ndarray],
) -> None:
    def mean(runs: list[np.ndarray], rows: np.ndarray | slice) -> float:
        return 100 * float(np.mean([score(truth[rows], run[rows]) for run in runs]))

    samples = np.random.default_rng(0).integers(len(truth), size=(1000, len(truth)))
    gains = [mean(ours, rows) - mean(plain, rows) for rows in samples]
    low, high = np.percentile(gains, [2.5, 97.5])
    mine = mean(ours, slice(None))
    theirs = mean(plain, slice(None))
    interval = f"{low:+.1f} to {high:+.1f}"
    print(
        f"{title}: {mine:.1f} against {theirs:.1f}, {mine - theirs:+.1f} ({interval})", flush=True
    )


def _test_probabilities(setting: Setting, name: str, preset: str = "default") -> list[np.ndarray]:
    versions = [
        find_version(setting.model(name, preset, seed), Tracker(str(setting.store)))
        for seed in SEEDS
    ]
    errors = [float(version.tags["test_calibration_error"]) for version in versions]
    print(f"{name}, {preset}: calibration error {np.mean(errors):.3f}")
    frames = (
        pd.read_parquet(version.source.removesuffix("model") + "test_predictions.parquet")
        for version in versions
    )
    return [np.array([[*p.values()] for p in frame.iloc[:, 1]]) for frame in frames]


def _reviews(setting: Setting, name: str) -> None:
    ours = _test_probabilities(setting, name)
    request = request_of("vistanet", setting.table(name), {"storage": setting.store})
    prepared = request.recipe.prepare(request, request.read(), Cluster(), Stopwatch())
    texts = [row.text for row in prepared.rows]
    y = prepared.data.labels
    train, valid, test = prepared.data.splits.values()
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    words.fit([texts[row] for row in train])
    blocks = [words.transform(texts)]
    if name == "mvsa":
        with tempfile.TemporaryDirectory() as folder:
            photos = prepared.features["photos"].staged(folder)[prepared.data.inputs.photos.values]
        sentences = TextEncoder(download_text_encoder(MINILM, 96), CPU)(texts)["sentences"]
        for features in (sentences[:, :384], photos):
            dense = features.astype(np.float32)
            scaled = StandardScaler().fit(dense[train]).transform(dense)
            blocks.append(sparse.csr_matrix(scaled / dense.shape[1] ** 0.5))
    x = sparse.hstack(blocks, format="csr")
    fitted = (
        LogisticRegression(C=c, max_iter=500).fit(x[train], y[train]) for c in (0.3, 1, 3, 10, 30)
    )
    plain = [max(fitted, key=lambda model: model.score(x[valid], y[valid])).predict_proba(x[test])]
    runs = {"default": ours}
    if name == "mvsa":
        runs["fast"] = _test_probabilities(setting, name, "fast")
    for preset, probabilities in runs.items():
        for metric in ("accuracy", "macro_f1"):
            _compare(
                f"{name}, {preset}, {metric}",
                lambda t, p, metric=metric: class_scores(t, p)[metric],
                y[test],
                probabilities,
                plain,
            )


@torch.no_grad()
def _outcome(task: DmanTask, network: Dman) -> Outcome:
    return network.outcome(task._infer(network, task.splits["test"]))


def _saved_network(setting: Setting, seed: int) -> Dman:
    bundle = load_bundle(setting.model("mirflickr", seed=seed), str(setting.store))
    network = Dman(bundle.config, bundle.shape)
    network.load_state_dict({name: torch.tensor(array) for name, array in bundle.weights.items()})
    return network.eval()


def _photos(setting: Setting) -> None:
    our_labels = _test_probabilities(setting, "mirflickr")
    request = request_of("dman", setting.table("mirflickr"), setting.options("mirflickr"))
    prepared = request.recipe.prepare(request, request.read(), Cluster(), Stopwatch())
    data = prepared.data
    ours = []
    plain = []
    with tempfile.TemporaryDirectory() as folder:
        data.features = {name: chosen.staged(folder) for name, chosen in prepared.features.items()}
        for seed in SEEDS:
            config = changed(request.config, {"embedder": "plain", "seed": seed})
            task = DmanTask(config, data, CPU, Ranks())
            torch.manual_seed(seed)
            baseline = task.build().eval()
            task.finish(baseline)
            plain.append(_outcome(task, baseline))
            ours.append(_outcome(task, _saved_network(setting, seed)))

    truth = data.truth(data.splits["test"])
    plain_labels = [run.labels.numpy() for run in plain]
    _compare("mirflickr, mAP", mean_average_precision, truth.labels, our_labels, plain_labels)
    asked_labels, their_tags = truth.label_queries()
    _compare(
        f"mirflickr, p@50 over {len(asked_labels)} queries",
        partial(precision_at, 50),
        truth.labels[:, asked_labels],
        [run.tags.numpy()[:, their_tags] for run in ours],
        [run.tags.numpy()[:, their_tags] for run in plain],
    )


def run(setting: Setting) -> None:
    side(_reviews, setting, "mvsa")
    side(_reviews, setting, "yelp-vistanet")
    side(_photos, setting)
