"""The GPU paths against the CPU's results, and their speed against eager float32 (target 3x).

    python -m benchmarks.gpu

It needs torch, torchvision, timm and transformers, and no Ray, data or download: weights and inputs
are random. It tries JPEG decoding too if torchcodec is there. With no GPU it runs small on the CPU,
which only shows that the script itself works.
"""

import io
import sys
import types
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# Import the models without the package's front door, which needs the command line's libraries.
sys.modules["vistaray"] = types.ModuleType("vistaray")
sys.modules["vistaray"].__path__ = [str(Path(__file__).parent.parent)]

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks import plain
from vistaray.models.config import DINOV2_SMALL, VGG16
from vistaray.models.devices import CPU, best_device, seconds, training_precision
from vistaray.models.dman import config as dman_config
from vistaray.models.dman import embedders
from vistaray.models.dman.links import Links
from vistaray.models.dman.task import DmanTask, SocialPhotos
from vistaray.models.encoders.jpeg import decode_jpegs
from vistaray.models.encoders.photo import PhotoEncoder, download_backbone
from vistaray.models.encoders.specs import REGIONS
from vistaray.models.encoders.text import mean_states
from vistaray.models.learner import Learner
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.models.vistanet import config as vistanet_config
from vistaray.models.vistanet.data import Reviews, Shape
from vistaray.models.vistanet.task import LabelledReviews, VistaNetTask

DEVICE = best_device()
ON_GPU = DEVICE.type == "cuda"
rng = np.random.default_rng(0)


def compare(title: str, ours: Callable[[], Any], eager: Callable[[], Any]) -> None:
    mine, theirs = seconds(ours), seconds(eager)
    print(
        f"{title}: {1000 * mine:.1f} ms against {1000 * theirs:.1f} ms, {theirs / mine:.2f}x",
        flush=True,
    )


def check(title: str, here: Any, on_cpu: Any, least: float) -> None:
    cosine = torch.cosine_similarity(
        *(torch.as_tensor(x).cpu().double().ravel() for x in (here, on_cpu)), dim=0
    )
    print(f"{title}: cosine to the CPU {cosine:.5f}")
    if not cosine >= least:
        raise SystemExit(f"{title} disagrees with the CPU.")


@torch.inference_mode()
def photo_encoding(name: str) -> None:
    frozen = download_backbone(name, None, pretrained=False)
    size = frozen.spec.size
    pixels = rng.integers(256, size=(1024 if ON_GPU else 2, size, size, 3), dtype=np.uint8)
    encoder = PhotoEncoder(frozen, [REGIONS], DEVICE)
    check(
        name,
        encoder([*pixels[:2]])[REGIONS],
        PhotoEncoder(frozen, [REGIONS], CPU)([*pixels[:2]])[REGIONS],
        0.995,
    )
    model = (
        timm.create_model(name, **({"img_size": size} if name == DINOV2_SMALL else {}))
        .eval()
        .to(DEVICE)
    )
    batches = (torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / 255).split(256)

    def eager() -> None:
        for batch in batches:
            model.forward_features(batch.to(DEVICE)).half().cpu()

    compare(f"{name}, {len(pixels)} photos", lambda: encoder([*pixels]), eager)
    if ON_GPU:
        encoder.trunk.after = 0
        compare(f"{name}, once a long job has tried compiling", lambda: encoder([*pixels]), eager)
        print(f"Compiling paid: {encoder.trunk.chosen is not encoder.trunk.eager}")


@torch.inference_mode()
def text_encoding() -> None:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(hidden_size=384, intermediate_size=1536)).eval()
    tokens = Ragged.of(rng.integers(1, 30_000, rng.integers(4, 40)) for _ in range(16))
    on_cpu = mean_states(model, tokens, CPU)
    with training_precision(DEVICE):
        check("Sentence encoder", mean_states(model.to(DEVICE), tokens, DEVICE), on_cpu, 0.995)


def jpeg_decoding() -> None:
    picture = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
    picture.resize((640, 480)).save(file := io.BytesIO(), "jpeg")
    files = [file.getvalue()] * 64

    def pillow(data: bytes) -> np.ndarray:
        (image := Image.open(io.BytesIO(data))).draft(None, (168, 168))
        return np.array(image.resize((168, 168)))

    check("JPEG pixels", decode_jpegs(files, 168, DEVICE)[0], pillow(files[0]), 0.999)
    compare(
        "Batched JPEG decoding against one CPU core",
        lambda: decode_jpegs(files, 168, DEVICE),
        lambda: [*map(pillow, files)],
    )


def _random(*shape: int) -> np.ndarray:
    return rng.random(shape, np.float32).astype(np.float16)


def _lists(count: int, values: int, most: int) -> Ragged:
    return Ragged.of(
        rng.choice(values, rng.integers(1, most + 1), replace=False) for _ in range(count)
    )


def training(title: str, make: Callable[[torch.device], Any]) -> tuple[Any, Learner, Any]:
    """Checks the gradients, and that a step never waits for the card."""
    gradients = []
    for device in (CPU, DEVICE):
        learner = Learner(task := make(device))
        batch = task.batches(0)[0]
        with training_precision(device):
            task.loss(learner.network, batch).backward()
        gradients.append(
            torch.cat(
                [
                    p.grad.to_dense().ravel()
                    for p in learner.network.parameters()
                    if p.grad is not None
                ]
            )
        )
    check(f"{title} gradients", *gradients[::-1], 0.98)
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("warn")
        learner.step(batch, 0, 100)
        torch.cuda.set_sync_debug_mode("default")
    return task, learner, batch


def vistanet_step(preset: str) -> None:
    config = vistanet_config.VistaNetConfig(
        **vistanet_config.VistaNetConfig.presets[preset] | {"dropout": 0.0}
    )
    features = {"photos": _random(256, 4096), "text0": _random(2000, 768)}
    inputs = Reviews(_lists(256, 2000, 25), _lists(2000, 40_000, 30), _lists(256, 256, 3), features)
    data = LabelledReviews(
        Shape([*"12345"], True, 40_000, 200, 768, 4096),
        inputs,
        rng.integers(5, size=256),
        {"train": np.arange(256)},
        np.array([]),
    )
    task, learner, rows = training(
        f"VistaNet {preset}", lambda device: VistaNetTask(config, data, device, Ranks())
    )
    if preset == "paper":
        network, labels = task.build().to(DEVICE), torch.tensor(data.labels[rows]).to(DEVICE)
        optimizer = torch.optim.RMSprop(network.parameters(), 1e-3, alpha=0.9)
        compare(
            "VistaNet paper step",
            lambda: learner.step(rows, 0, 100),
            lambda: plain.vistanet_step(
                network,
                optimizer,
                plain.padded_batch(inputs, rows, network.mean_photo),
                labels,
                True,
            ),
        )


def dman_step(preset: str) -> None:
    config, count = (
        dman_config.DmanConfig(**dman_config.DmanConfig.presets[preset] | {"dropout": 0.0}),
        1000 if ON_GPU else 20,
    )
    shape = embedders.Shape([*map(str, range(count))], [*"abcde"], 512, 0, 0)
    links = Links.of(
        Ragged.of(rng.choice(512, 2, replace=False) for _ in range(2500)), np.ones(512, bool)
    )
    splits = {"train": np.arange(512), "valid": np.arange(0, 512, 8)}
    data = SocialPhotos(
        shape,
        np.arange(512),
        _lists(512, count, 8),
        _lists(512, 5, 3),
        links,
        {},
        splits,
        {"regions": _random(512, 49, 512)},
    )
    task, learner, step = training(
        f"DMAN {preset}", lambda device: DmanTask(config, data, device, Ranks())
    )
    if preset == "paper":
        optimizer = torch.optim.SGD(task.network.embedder.parameters(), config.lr, momentum=0.9)
        compare(
            "DMAN paper step",
            lambda: learner.step(step, 0, 100),
            lambda: plain.dman_step(task, optimizer, step),
        )


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: these times say nothing.")
    for backbone in (DINOV2_SMALL, VGG16):
        photo_encoding(backbone)
    text_encoding()
    if find_spec("torchcodec"):
        jpeg_decoding()
    for name in ("paper", "default"):
        vistanet_step(name)
        dman_step(name)
