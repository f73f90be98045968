"""Each interface on 100,000 rows. The models are light, so that the time is the pipeline's own:
DMAN on synthetic ready-made features, and `paper` VistaNet on MVSA's tweets, repeated."""

import base64
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import vistaray
from benchmarks.harness import Setting, side, timed
from benchmarks.scale import SETTINGS, make
from benchmarks.server import served
from vistaray.pipelines.registry.models import model_folder

ROWS = 100_000
PHOTOS, REVIEWS = "models:/photos/1", "models:/reviews/1"


def _make(setting: Setting, folder: Path) -> None:
    make(folder, (1000, ROWS))
    tweets = pd.DataFrame(setting.rows("mvsa"))[["text", "label"]]
    tweets = tweets.sample(ROWS, replace=True, random_state=0, ignore_index=True)
    tweets["text"] += " " + tweets.index.astype(str)
    tweets.to_csv(folder / "reviews.csv", index=False)
    vistaray.train("dman", folder / "1000.parquet", set=SETTINGS, name="photos", storage=folder)


def _serve(folder: Path) -> float:
    photos = (base64.b64encode((folder / f"{n}.npy").read_bytes()).decode() for n in range(1000))
    rows = [{"photo": photo} for photo in photos]
    with model_folder(PHOTOS, str(folder)) as model, served(model) as post:
        return timed(lambda: [post(rows) for _ in range(ROWS // len(rows))])[0]


def _calls(folder: Path) -> dict[str, Callable[[], Any]]:
    photos, reviews, at = folder / f"{ROWS}.parquet", folder / "reviews.csv", {"storage": folder}
    light = {"preset": "paper", "set": {"epochs": 1, "batch_size": 256}, "name": "reviews"}
    return {
        "train dman --dry-run, all linked as one group": lambda: vistaray.train(
            "dman", photos, link_by="album", dry_run=True, **at
        ),
        "extract": lambda: vistaray.extract(photos, **at),
        "store size": lambda: vistaray.store("size", **at),
        "predict dman": lambda: vistaray.predict(PHOTOS, photos, output=folder / "o.parquet", **at),
        "evaluate dman": lambda: vistaray.evaluate(PHOTOS, photos, **at),
        "explain dman": lambda: vistaray.explain(PHOTOS, photos, output=folder / "o.html", **at),
        "index": lambda: vistaray.index(PHOTOS, photos, output=folder / "index", **at),
        "train vistanet": lambda: vistaray.train("vistanet", reviews, **light, **at),
        "predict vistanet": lambda: vistaray.predict(
            REVIEWS, reviews, output=folder / "o.csv", **at
        ),
        "Python, vistanet": lambda: vistaray.load(REVIEWS, **at).predict(pd.read_csv(reviews)),
    }


def _seconds(folder: Path, name: str) -> float:
    return _serve(folder) if name == "served dman" else timed(_calls(folder)[name])[0]


def run(setting: Setting) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        side(_make, setting, folder := Path(scratch))
        for name in (*_calls(folder), "served dman"):
            done = side(_seconds, folder, name)
            print(
                f"{name}: {done.value:.1f} s, largest process {done.private_gb:.2f} GB", flush=True
            )
