"""How long a user waits for small things: commands, one row in Python, one served request."""

import base64
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import vistaray
from benchmarks.harness import VISTARAY, Setting, median_ms, side, timed
from benchmarks.server import served
from vistaray.pipelines.registry.models import model_folder


def in_python(setting: Setting, name: str, preset: str) -> tuple[float, float]:
    model, rows = (
        vistaray.load(setting.model(name, preset), storage=setting.store),
        setting.rows(name),
    )
    return median_ms(lambda row: model.predict([row]), rows[:60]), 500 / timed(
        lambda: model.predict(rows[100:600])
    )[0]


def _request(row: dict[str, Any]) -> dict[str, Any]:
    photo = base64.b64encode(Path(row.get("photo") or row["photos"][0]).read_bytes()).decode()
    return (
        {"text": row["text"], "photos": [photo]}
        if "text" in row
        else {"photo": photo, "tags": row["tags"]}
    )


def _served(setting: Setting, name: str) -> tuple[float, float]:
    """A request's time, and the model's own for the same rows: decoding, encoders and network."""
    from vistaray.pipelines.inputs.tables import Row

    rows = setting.rows(name)[:60]
    with model_folder(setting.model(name), str(setting.store)) as folder:
        predictor = vistaray.load(folder)._predictor
        bare = [
            Row(
                "",
                "",
                row.get("text", ""),
                tuple(row.get("photos") or [row["photo"]]),
                tags=tuple(row.get("tags", ())),
            )
            for row in rows
        ]
        own = median_ms(lambda row: predictor.answer([row]), bare)
        with served(folder) as post:
            return median_ms(post, [[_request(row)] for row in rows]), own


def _first_step(setting: Setting) -> float:
    """A worker writes its first progress just before its first step."""
    runs, started = setting.store / "runs", time.perf_counter()
    earlier = {*runs.glob("*")}
    command = [
        *VISTARAY,
        "train",
        "vistanet",
        setting.table("mvsa"),
        "--storage",
        setting.store,
        "--name",
        f"again-{time.time_ns()}",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while not {path.parent.parent for path in runs.glob("*/train/progress.json")} - earlier:
            assert job.poll() is None
            time.sleep(0.05)
        return time.perf_counter() - started


def run(setting: Setting) -> None:
    reviews, photos = setting.model("mvsa"), setting.model("mirflickr")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("mvsa", "mirflickr"):
            Path(folder, f"{name}.json").write_text(
                json.dumps([row for row in setting.rows(name) if row["split"] == "test"][:10])
            )
        for words in (
            "train --help",
            f"predict {reviews} mvsa.json --output out.jsonl",
            f"predict {photos} mirflickr.json --output out.jsonl",
            f"evaluate {reviews} mvsa.json",
            f"explain {reviews} mvsa.json --output out.html",
            f"index {photos} mirflickr.json --output index",
            "search index --tag sky",
        ):
            command = [*VISTARAY, *words.split(), "--storage", setting.store]
            seconds, _ = timed(
                lambda command=command: subprocess.run(
                    command, cwd=folder, check=True, capture_output=True
                )
            )
            print(f"vistaray {words}: {seconds:.1f} s", flush=True)
    print(f"A second train on mvsa: first step after {_first_step(setting):.1f} s (target 20)")
    for name, preset in (("mvsa", "default"), ("mvsa", "fast"), ("mirflickr", "default")):
        setting.model(name, preset)
        one, rate = side(in_python, setting, name, preset, as_caller=True).value
        print(
            f"Python, {name}, {preset}: one row in {one:.1f} ms, {rate:.0f} rows a second",
            flush=True,
        )
    for name in ("mvsa", "mirflickr"):
        request, own = side(_served, setting, name).value
        print(
            f"Served, {name}: {request:.1f} ms, {request - own:.1f} more than the model's "
            "own (target 15)"
        )
