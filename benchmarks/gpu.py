"""The GPU paths against the CPU's results, and their speed against eager float32 (target 3x).

    python -m benchmarks.gpu

It needs torch, torchvision, timm and transformers, and no Ray, data or download: weights and inputs
are random. It tries JPEG decoding too if torchcodec is there. With no GPU it runs small on the CPU,
which only shows that the script itself works.
"""

import io
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks import plain
from vistaray.models.config import DINOV2_SMALL, VGG16
from vistaray.models.devices import (
    CPU,
    best_device,
    device_name,
    gpu_precision,
    half_type,
    seconds,
    training_precision,
)
from vistaray.models.dman import embedders
from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.links import Links
from vistaray.models.dman.task import DmanTask
from vistaray.models.encoders.jpeg import decode_jpegs
from vistaray.models.encoders.photo import PhotoEncoder, download_backbone
from vistaray.models.encoders.specs import REGIONS
from vistaray.models.encoders.text import mean_states
from vistaray.models.learner import Learner
from vistaray.models.ragged import Ragged
from vistaray.models.ranks import Ranks
from vistaray.models.task import Task
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Reviews, Shape
from vistaray.models.vistanet.task import LabelledReviews, VistaNetTask

DEVICE = best_device()
ON_GPU = DEVICE.type == "cuda"
# The least cosines to the CPU's results. Features are made in float16, and gradients in bfloat16.
FEATURES_AGREE = 0.999
GRADIENTS_AGREE = 0.98
rng = np.random.default_rng(0)


def compare(title: str, ours: Callable[[], Any], eager: Callable[[], Any]) -> None:
    mine = seconds(ours)
    theirs = seconds(eager)
    times = f"{1000 * mine:.1f} ms against {1000 * theirs:.1f} ms"
    print(f"{title}: {times}, {theirs / mine:.2f}x", flush=True)


def check(title: str, here: Any, on_cpu: Any, least: float) -> None:
    vectors = [torch.as_tensor(x).cpu().double().ravel() for x in (here, on_cpu)]
    cosine = torch.cosine_similarity(*vectors, dim=0)
    print(f"{title}: cosine to the CPU {cosine:.5f}")
    if not cosine >= least:
        raise SystemExit(f"{title} disagrees with the CPU.")


@torch.inference_mode()
def photo_encoding(name: str) -> None:
    frozen = download_backbone(name, None, pretrained=False)
    size = frozen.spec.size
    pixels = rng.integers(256, size=(1024 if ON_GPU else 2, size, size, 3), dtype=np.uint8)
    encoder = PhotoEncoder(frozen, [REGIONS], DEVICE)
    on_cpu = PhotoEncoder(frozen, [REGIONS], CPU)([*pixels[:2]])
    check(name, encoder([*pixels[:2]])[REGIONS], on_cpu[REGIONS], FEATURES_AGREE)

    options = {"img_size": size} if name == DINOV2_SMALL else {}
    model = timm.create_model(name, **options).eval().to(DEVICE)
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
    with gpu_precision(DEVICE, half_type(DEVICE)):
        here = mean_states(model.to(DEVICE), tokens, DEVICE)
    check("Sentence encoder", here, on_cpu, FEATURES_AGREE)


def jpeg_decoding() -> None:
    picture = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
    file = io.BytesIO()
    picture.resize((640, 480)).save(file, "jpeg")
    files = [file.getvalue()] * 64

    def pillow(data: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(data))
        image.draft(None, (168, 168))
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


def _gradients(task: Task) -> torch.Tensor:
    network = Learner(task).network
    with training_precision(task.device):
        loss = task.loss(network, task.batches(0)[0])
    loss.backward()
    found = [weight.grad for weight in network.parameters() if weight.grad is not None]
    return torch.cat([gradient.to_dense().ravel() for gradient in found])


def training(title: str, make: Callable[[torch.device], Any]) -> tuple[Any, Learner, Any]:
    """Checks the gradients, and has torch warn if a step waits for the card."""
    task = make(DEVICE)
    check(f"{title} gradients", _gradients(task), _gradients(make(CPU)), GRADIENTS_AGREE)
    learner = Learner(task)
    batch = task.batches(0)[0]
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("warn")
        learner.step(batch, 0, 100)
        torch.cuda.set_sync_debug_mode("default")
    return task, learner, batch


def vistanet_step(preset: str) -> None:
    config = VistaNetConfig(**VistaNetConfig.presets[preset] | {"dropout": 0.0})
    reviews, sentences, terms = 256, 2000, 40_000
    inputs = Reviews(
        sentences=_lists(reviews, sentences, 25),
        terms=_lists(sentences, terms, 30),
        photos=_lists(reviews, reviews, 3),
        features={"photos": _random(reviews, 4096), "text0": _random(sentences, 768)},
    )
    shape = Shape([*"12345"], True, terms, word_size=200, sentence_width=768, photo_width=4096)
    labels = rng.integers(5, size=reviews)
    splits = {"train": np.arange(reviews), "valid": np.arange(0, reviews, 8)}
    data = LabelledReviews(shape, inputs, labels, splits, np.array([]))
    task, learner, rows = training(
        f"VistaNet {preset}", lambda device: VistaNetTask(config, data, device, Ranks())
    )
    if preset != "paper":
        return
    network = task.build().to(DEVICE)
    optimizer = torch.optim.RMSprop(network.parameters(), 1e-3, alpha=0.9)
    truth = torch.tensor(labels[rows]).to(DEVICE)

    def eager() -> None:
        batch = plain.padded_batch(inputs, rows, network.mean_photo)
        plain.vistanet_step(network, optimizer, batch, truth, packed=True)

    compare("VistaNet paper step", lambda: learner.step(rows, 0, 100), eager)


def dman_step(preset: str) -> None:
    config = DmanConfig(**DmanConfig.presets[preset] | {"dropout": 0.0})
    photos = 512
    tags = 1000 if ON_GPU else 20
    pairs = Ragged.of(rng.choice(photos, 2, replace=False) for _ in range(2500))
    data = SocialPhotos(
        shape=embedders.Shape([*map(str, range(tags))], [*"abcde"], 512, 0, 0),
        photos=np.arange(photos),
        tags=_lists(photos, tags, 8),
        labels=_lists(photos, 5, 3),
        links=Links.of(pairs, np.ones(photos, bool)),
        held_out={"valid": np.empty((0, 2), np.int64)},
        splits={"train": np.arange(photos), "valid": np.arange(0, photos, 8)},
        features={"regions": _random(photos, 49, 512)},
    )
    task, learner, step = training(
        f"DMAN {preset}", lambda device: DmanTask(config, data, device, Ranks())
    )
    if preset != "paper":
        return
    optimizer = torch.optim.SGD(task.network.embedder.parameters(), config.lr, momentum=0.9)
    compare(
        "DMAN paper step",
        lambda: learner.step(step, 0, 100),
        lambda: plain.dman_step(task, optimizer, step),
    )


if __name__ == "__main__":
    print(device_name(DEVICE) if ON_GPU else "No GPU: these times say nothing.")
    for backbone in (DINOV2_SMALL, VGG16):
        photo_encoding(backbone)
    text_encoding()
    if find_spec("torchcodec"):
        jpeg_decoding()
    for name in ("paper", "default"):
        vistanet_step(name)
        dman_step(name)
