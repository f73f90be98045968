"""DMAN on 30,000 and 300,000 synthetic rows with ready-made features and up to 10 million links,
from a cold store."""

import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import vistaray
from benchmarks.harness import Setting, side

REGIONS, WIDTH = 16, 256  # 8 kB a photo, 2.5 GB in all
SETTINGS = {"epochs": 1, "batch_size": 256, "max_tags": 100, "hidden_size": 32, "tag_encoder": None}


def make(folder: Path, sizes: tuple[int, ...]) -> None:
    rng, count = np.random.default_rng(0), max(sizes)
    kinds, templates = rng.integers(100, size=count), []
    for _ in range(100):
        np.save(file := io.BytesIO(), rng.normal(size=(REGIONS, WIDTH)).astype(np.float16))
        templates.append(file.getvalue()[:-8])
    for number, ending in enumerate(rng.normal(size=(count, 4)).astype(np.float16)):
        (folder / f"{number}.npy").write_bytes(templates[kinds[number]] + ending.tobytes())
    ids = np.arange(count)
    columns = {
        "id": ids,
        "photo": [f"{n}.npy" for n in ids],
        "tags": [[f"t{k}"] for k in kinds],
        "labels": kinds % 10,
        "album": ids // 100_000,
    }
    for size in sizes:
        pq.write_table(pa.table(columns)[:size], folder / f"{size}.parquet")
        source, target = rng.integers(size, size=(2, size * 100 // 3))
        pq.write_table(
            pa.table({"source": source, "target": target}), folder / f"links-{size}.parquet"
        )


def _train(folder: Path, size: int) -> Any:
    links = folder / f"links-{size}.parquet"
    return vistaray.train(
        "dman",
        folder / f"{size}.parquet",
        links=links,
        set=SETTINGS,
        name="scale",
        storage=folder / f"store-{size}",
    ).seconds


def run(setting: Setting) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, totals = Path(scratch), []
        side(make, folder, sizes := (30_000, 300_000))
        for size in sizes:
            trained = side(_train, folder, size)
            totals.append(trained.value["total"])
            features = size * REGIONS * WIDTH * 2 / 1e9
            print(
                f"{size:,} rows: {trained.value}; features {features:.2f} GB, "
                f"largest private memory {trained.private_gb:.2f} GB",
                flush=True,
            )
        print(
            f"Ten times the rows and links took {totals[1] / totals[0]:.1f} times as long "
            "(target 12)"
        )
