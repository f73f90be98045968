"""Predicting 1,000 rows with nothing cached, beside an eager, padded loop over the same model."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoTokenizer

import vistaray
from benchmarks.extraction import Eager, plain_transform
from benchmarks.harness import Setting, agree, ratio, side, timed
from vistaray.models.config import DINOV2_SMALL
from vistaray.models.devices import CPU
from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.data import Batcher, Reviews
from vistaray.pipelines.recipes.vistanet.sentences import Sentences
from vistaray.pipelines.registry.models import load_bundle

ROWS, BATCH = 1000, 32


def _ours(setting: Setting, name: str) -> tuple[float, np.ndarray]:
    model, rows = (
        vistaray.load(setting.model(name), storage=setting.store),
        setting.rows(name)[:ROWS],
    )
    model.predict(rows[-2:])
    seconds, frame = timed(lambda: model.predict(rows))
    return seconds, np.array(
        [[*p.values()] for p in frame["labels" if name == "mirflickr" else "probabilities"]]
    )


@torch.inference_mode()
def _eager(setting: Setting, name: str) -> tuple[float, np.ndarray]:
    predictor = load_bundle(setting.model(name), str(setting.store)).predictor(CPU)
    network, backbone, transform = predictor.network, Eager(DINOV2_SMALL), plain_transform(168)
    if name != "mirflickr":
        (encoder,) = predictor.config.text_encoders
        tokenizer, text_model = (
            AutoTokenizer.from_pretrained(encoder),
            AutoModel.from_pretrained(encoder, use_kernels=False),
        )

    def photos(paths: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        found = backbone(
            {"image": torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])}
        )
        regions = torch.tensor(found["regions"]).float()
        return regions, torch.cat([torch.tensor(found["whole"]).float(), regions.mean(1)], 1)

    def social(rows: list[dict[str, Any]]) -> torch.Tensor:
        tags = torch.tensor(
            [[float(tag in row["tags"]) for tag in predictor.shape.tags] for row in rows]
        )
        return network.outcome(network(*photos([row["photo"] for row in rows]), tags)).labels

    def reviews(rows: list[dict[str, Any]]) -> torch.Tensor:
        sentences = Sentences.of([row["text"] for row in rows], predictor.config)
        tokens = tokenizer(
            sentences.distinct, padding=True, truncation=True, max_length=98, return_tensors="pt"
        )
        layers, real = (
            text_model(**tokens, output_hidden_states=True).hidden_states,
            tokens["attention_mask"][..., None],
        )
        text = (torch.cat([layers[12], layers[8]], 2) * real).sum(1) / real.sum(1)
        features = {
            "text0": text.numpy(),
            "photos": photos([row["photos"][0] for row in rows])[1].numpy(),
        }
        inputs = Reviews(
            sentences.of_review,
            sentences.terms(predictor.numbers, None),
            Ragged.of([n] for n in range(len(rows))),
            features,
        )
        return network.probabilities(network(Batcher(inputs, CPU)(np.arange(len(rows)))))

    rows, predict = setting.rows(name)[:ROWS], social if name == "mirflickr" else reviews
    predict(rows[-2:])
    return timed(
        lambda: torch.cat([predict(rows[at : at + BATCH]) for at in range(0, ROWS, BATCH)]).numpy()
    )


def run(setting: Setting) -> None:
    for name in ("mvsa", "mirflickr"):
        setting.model(name)
        ours, plain = side(_ours, setting, name), side(_eager, setting, name)
        agree(np.abs(ours.value[1] - plain.value[1]).max() < 5e-3, f"probabilities on {name}")
        ratio(f"Predict {ROWS:,} rows of {name}", ours, plain, 1.5)
