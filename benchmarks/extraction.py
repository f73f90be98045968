"""Files to stored features, beside the recipe in Ray's guide to batch inference on images.

Both sides start with Ray running, and pay for loading the model and starting their actors.
"""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.harness import Setting, agree, median_ms, ratio, side, timed
from vistaray.models.config import DINOV2_SMALL, VGG16
from vistaray.models.devices import CPU
from vistaray.models.encoders.photo import PhotoEncoder, download_backbone
from vistaray.models.encoders.specs import REGIONS
from vistaray.models.kernels.linear import FrozenProduct
from vistaray.pipelines.inputs.photos import Decoder

SIZES = {VGG16: 224, DINOV2_SMALL: 168}


def plain_transform(size: int) -> Any:
    resize = transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC)
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return transforms.Compose([resize, transforms.ToTensor(), normalize])


class Eager:
    def __init__(self, name: str) -> None:
        grid = {"img_size": SIZES[name]} if name == DINOV2_SMALL else {}
        self.model = timm.create_model(name, pretrained=True, num_classes=0, **grid).eval()

    @torch.inference_mode()
    def __call__(self, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        grid = self.model.forward_features(torch.as_tensor(batch["image"]))
        whole = self.model.forward_head(grid, pre_logits=True)
        regions = grid[:, 1:] if grid.ndim == 3 else grid.flatten(2).mT
        return {"whole": whole.half().numpy(), "regions": regions.half().contiguous().numpy()}


def _ours(name: str, folder: Path) -> tuple[float, int]:
    import vistaray
    from vistaray.pipelines.runtime.cluster import Cluster

    rows = [{"photo": str(path)} for path in folder.iterdir()]
    with Cluster() as cluster, tempfile.TemporaryDirectory() as store:
        cluster.start()
        return timed(lambda: vistaray.extract(rows, backbone=name, storage=store).photos["encoded"])


def _recipe(name: str, folder: Path) -> tuple[float, int]:
    import pyarrow.dataset
    import ray

    from vistaray.pipelines.runtime.cluster import Cluster

    transform = plain_transform(SIZES[name])
    with Cluster() as cluster, tempfile.TemporaryDirectory() as store:
        cores = cluster.start().cpus
        ray.data.DataContext.get_current().enable_progress_bars = False

        def extract() -> None:
            photos = ray.data.read_images(str(folder), mode="RGB")
            photos = photos.map(
                lambda row: {"image": transform(Image.fromarray(row["image"])).numpy()}
            )
            # Its actors reserve no CPU, so that every core can both decode and encode.
            pool = ray.data.ActorPoolStrategy(size=cores)
            photos.map_batches(
                Eager, fn_constructor_args=[name], batch_size=16, compute=pool, num_cpus=0
            ).write_parquet(store)

        return timed(extract)[0], pyarrow.dataset.dataset(store).count_rows()


def _check(name: str, jpegs: list[bytes]) -> None:
    size = SIZES[name]
    pixels = [Decoder(size, None)(data) for data in jpegs]
    encoder = PhotoEncoder(download_backbone(name, None), [REGIONS], CPU)
    ours = torch.tensor(encoder(pixels)[REGIONS]).float().flatten(1)

    eager = Eager(name)
    same_pixels = [Image.fromarray(array) for array in pixels]
    fully_decoded = [Image.open(io.BytesIO(data)).convert("RGB") for data in jpegs]
    for what, images, least in (
        ("the same pixels", same_pixels, 0.999),
        ("a full decode", fully_decoded, 0.95),  # we decode JPEGs at a reduced scale
    ):
        batch = torch.stack([*map(plain_transform(size), images)])
        theirs = torch.tensor(eager({"image": batch})["regions"]).float().flatten(1)
        cosine = torch.cosine_similarity(ours, theirs).min()
        print(f"{name}: least cosine to eager on {what} {cosine:.5f}")
        agree(cosine > least, name)


def _twelve_megapixels(data: bytes) -> bytes:
    """Enlarged, with synthetic grain that brings the file to a camera's size."""
    pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB").resize((4000, 3000)), np.int16)
    grain = np.random.default_rng(0).integers(-5, 6, (3000, 4000, 1), np.int16)
    grainy = (pixels + grain).clip(0, 255).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(grainy).save(file, "jpeg", quality=90)
    return file.getvalue()


def _backbone_operations() -> int:
    """Multiplications and additions in DINOv2-small, for one photo of 168 pixels."""
    layers = 12
    width = 384
    patches = 12 * 12
    tokens = patches + 1
    embedding = patches * (3 * 14 * 14) * width
    dense = tokens * 12 * width**2  # 4 for attention's products, and 8 for the feed-forward half
    attention = 2 * tokens**2 * width
    return 2 * (embedding + layers * (dense + attention))


def _gflops(operations: int, work: Callable[[Any], Any], given: Any) -> float:
    return operations / median_ms(work, [given] * 5) / 1e6


def _forward_share() -> str:
    """How near the default backbone comes to this core's best rate on a large product."""
    torch.set_num_threads(1)
    encoder = PhotoEncoder(download_backbone(DINOV2_SMALL, None), [REGIONS], CPU)
    photos = [np.zeros((168, 168, 3), np.uint8)] * 16
    rate = _gflops(len(photos) * _backbone_operations(), encoder, photos)

    square = torch.randn(2048, 2048)
    products = (square.mm, FrozenProduct(square, None))
    peak = max(_gflops(2 * len(square) ** 3, product, square) for product in products)
    return f"Default backbone, one core: {rate:.0f} of {peak:.0f} GFLOP/s, {rate / peak:.0%}"


def run(setting: Setting) -> None:
    web = [Path(row["photo"]).read_bytes() for row in setting.rows("coco")]
    large = [_twelve_megapixels(data) for data in web[:8]]
    for title, name, jpegs, count in (
        ("VGG-16, 1,024 web-size photos", VGG16, web, 1024),
        ("Default backbone, 512 photos of 12 MP", DINOV2_SMALL, large, 512),
    ):
        side(_check, name, jpegs[:4])
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                # Bytes past a JPEG's end make each copy new to the store.
                data = jpegs[number % len(jpegs)] + b"%d" % number
                Path(folder, f"{number}.jpg").write_bytes(data)
            ours = side(_ours, name, Path(folder))
            plain = side(_recipe, name, Path(folder))
        agree(ours.value[1] == plain.value[1] == count, "photos stored")
        ratio(title, ours, plain, 2)
    print(side(_forward_share).value)
