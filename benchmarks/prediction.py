"""Predicting 1,000 rows with nothing cached, beside an eager, padded loop over the same model.

Our side goes through the Python API, in a process that is left as a caller's would be.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import vistaray
from benchmarks.extraction import SIZES, Eager, plain_transform
from benchmarks.harness import Setting, agree, ratio, side, timed
from vistaray.models.config import DINOV2_SMALL
from vistaray.models.devices import CPU
from vistaray.models.vistanet.data import Batcher
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.vistanet.sentences import Sentences
from vistaray.pipelines.registry.models import load_bundle

ROWS = 1000
BATCH = 32
SCORES = {"mvsa": "probabilities", "mirflickr": "labels"}  # the column that is compared
Records = list[dict[str, Any]]


def _ours(setting: Setting, name: str) -> tuple[float, np.ndarray]:
    model = vistaray.load(setting.model(name), storage=setting.store)
    rows = setting.rows(name)[:ROWS]
    model.predict(rows[-2:])  # neither side pays for its first call
    seconds, frame = timed(lambda: model.predict(rows))
    return seconds, np.array([[*scores.values()] for scores in frame[SCORES[name]]])


class _EagerPhotos:
    def __init__(self) -> None:
        self.backbone = Eager(DINOV2_SMALL)
        self.transform = plain_transform(SIZES[DINOV2_SMALL])

    def __call__(self, paths: list[str]) -> tuple[Tensor, Tensor]:
        """The regions, and the vector for the whole photo."""
        pixels = torch.stack([self.transform(Image.open(path).convert("RGB")) for path in paths])
        found = self.backbone({"image": pixels})
        regions = torch.tensor(found["regions"]).float()
        class_token = torch.tensor(found["whole"]).float()
        return regions, torch.cat([class_token, regions.mean(1)], 1)


class _EagerText:
    def __init__(self, name: str, max_words: int) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name, use_kernels=False)
        self.most_tokens = max_words + 2  # with the marks for the start and the end

    def __call__(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.most_tokens, return_tensors="pt"
        )
        layers = self.model(**tokens, output_hidden_states=True).hidden_states
        two_thirds_up = (len(layers) - 1) * 2 // 3
        states = torch.cat([layers[-1], layers[two_thirds_up]], 2)
        real = tokens["attention_mask"][..., None]
        return (states * real).sum(1) / real.sum(1)


def _label_photos(predictor: Any, photos: _EagerPhotos, records: Records) -> Tensor:
    known_tags = predictor.shape.tags
    tags = torch.tensor([[float(tag in row["tags"]) for tag in known_tags] for row in records])
    regions, whole = photos([row["photo"] for row in records])
    return predictor.network.outcome(predictor.network(regions, whole, tags)).labels


def _rate_reviews(
    predictor: Any, photos: _EagerPhotos, text: _EagerText, records: Records
) -> Tensor:
    rows = [Row("", "", record["text"], tuple(record["photos"])) for record in records]
    reviews, features = predictor.assembler(
        rows,
        Sentences.of([row.text for row in rows], predictor.config),
        keys={path: path for row in rows for path in row.photos},
        photo_features=lambda paths: photos(paths)[1].numpy(),
        sentence_features=lambda texts: [text(texts).numpy()],
    )
    batch = Batcher(replace(reviews, features=features), CPU)(np.arange(len(rows)))
    return predictor.network.probabilities(predictor.network(batch))


def _eager_model(setting: Setting, name: str) -> Callable[[Records], Tensor]:
    predictor: Any = load_bundle(setting.model(name), str(setting.store)).predictor(CPU)
    if name == "mirflickr":
        return partial(_label_photos, predictor, _EagerPhotos())
    (encoder,) = predictor.config.text_encoders
    text = _EagerText(encoder, predictor.config.max_words)
    return partial(_rate_reviews, predictor, _EagerPhotos(), text)


@torch.inference_mode()
def _eager(setting: Setting, name: str) -> tuple[float, np.ndarray]:
    predict = _eager_model(setting, name)
    rows = setting.rows(name)[:ROWS]
    predict(rows[-2:])
    batches = [rows[start : start + BATCH] for start in range(0, ROWS, BATCH)]
    return timed(lambda: torch.cat([predict(batch) for batch in batches]).numpy())


def run(setting: Setting) -> None:
    for name in SCORES:
        setting.model(name)
        ours = side(_ours, setting, name, as_caller=True)
        plain = side(_eager, setting, name)
        agree(np.abs(ours.value[1] - plain.value[1]).max() < 5e-3, f"probabilities on {name}")
        ratio(f"Predict {ROWS:,} rows of {name}", ours, plain, 1.5)
