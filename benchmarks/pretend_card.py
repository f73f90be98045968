"""What the tests' pretend card can count: kernels, waits, memory, and the error of float16.

    python -m benchmarks.pretend_card

It times nothing, and needs no GPU.
"""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BertConfig, BertModel

from tests.pretend_cuda import CUDA, pretend_card
from tests.small_tables import PRESETS, Table, kernels_in_a_step, write_inputs
from vistaray.models.config import DINOV2_SMALL
from vistaray.models.devices import CPU, training_precision
from vistaray.models.encoders import text
from vistaray.models.encoders.photo import PhotoEncoder, download_backbone
from vistaray.models.encoders.specs import REGIONS, WHOLE
from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.config import E5_SMALL


def steps(inputs: dict[str, Any]) -> None:
    for model, preset in PRESETS:
        table = Table(inputs, model, preset)
        with pretend_card() as card:
            kernels = kernels_in_a_step(table.task(CUDA), card)
        print(f"{model} {preset}: {kernels} kernels and {card.waits.total()} waits in a step")


def encoding(name: str, build: Callable[[torch.device], Any], inputs: Sequence[Any]) -> None:
    expected = build(CPU)(inputs)
    with pretend_card() as card:
        encoder = build(CUDA)
        card.reset_counts()
        found = encoder(inputs)
    print(f"{name}: {len(card.kernels)} kernels and {card.waits.total()} wait(s) in a batch")
    for output, values in expected.items():
        exact = values.reshape(len(inputs), -1).astype(float)
        difference = found[output].reshape(len(inputs), -1) - exact
        errors = np.linalg.norm(difference, axis=1) / np.linalg.norm(exact, axis=1)
        print(f"  {output}: at most {errors.max():.2%} from the CPU's")


def encoders(inputs: dict[str, Any]) -> None:
    backbone = download_backbone(DINOV2_SMALL, None)
    side = backbone.spec.size
    files = sorted(inputs["folder"].glob("photos/*.jpg"))[:4]
    photos = [np.array(Image.open(file).resize((side, side))) for file in files]
    encoding(DINOV2_SMALL, lambda device: PhotoEncoder(backbone, [WHOLE, REGIONS], device), photos)

    frozen = text.download_text_encoder(E5_SMALL, 96)
    reviews = [json.loads(line)["text"] for line in inputs["vistanet"].read_text().splitlines()]
    encoding(E5_SMALL, lambda device: text.TextEncoder(frozen, device), reviews[:8])


def activations() -> None:
    """Of an encoder of E5-base's size, from the growth between two small batches."""
    length = 32
    held = {}
    with pretend_card() as card:
        transformer = BertModel(BertConfig(), add_pooling_layer=False).to(CUDA).train()
        for sentences in (1, 3):
            with training_precision(CUDA):
                states = text.mean_states(transformer, Ragged.of([range(length)] * sentences), CUDA)
            held[sentences] = card.used
            del states
    each = (held[3] - held[1]) / (2 * length)
    limit = text.TOKENS_WITH_ACTIVATIONS
    print(f"Activations: {each / 1e3:.0f} kB a token, so {each * limit / 1e9:.1f} GB for {limit}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        written = write_inputs(Path(folder))
        steps(written)
        encoders(written)
    activations()
