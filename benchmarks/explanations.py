"""Whether the attention means something: COCO's boxes for DMAN, and deleting sentences for
VistaNet."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

import vistaray
from benchmarks.harness import Setting, side
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.predictor import batched


def _interval(differences: np.ndarray, weights: np.ndarray) -> str:
    samples = np.random.default_rng(0).integers(len(differences), size=(1000, len(differences)))
    low, high = np.percentile(differences[samples].sum(1) / weights[samples].sum(1), [2.5, 97.5])
    return f"{differences.sum() / weights.sum():+.3f} ({low:+.3f} to {high:+.3f})"


def _pointing(setting: Setting) -> None:
    """For each photo and each of its objects that is a tag: is the map's peak inside such a box?"""
    photos, seeds = setting.rows("coco"), (0, 1, 2)
    peaks, centres, asked = np.zeros((3, len(photos)))
    for seed in seeds:
        predictor = vistaray.load(
            setting.model("mirflickr", seed=seed), storage=setting.store
        )._predictor
        rows = batched((Row("", "", photos=(photo["photo"],)) for photo in photos), 16)
        maps = (one for chunk in rows for one in predictor.answer(chunk, maps=True).arrays["maps"])
        for number, (photo, weights) in enumerate(zip(photos, maps, strict=True)):
            size, side_length = (
                np.array(Image.open(photo["photo"]).size),
                math.isqrt(weights.shape[1]),
            )
            for name in photo["tags"]:
                boxes = np.array([box["xywh"] for box in photo["boxes"] if box["tag"] == name])
                if (tag := "people" if name == "person" else name) in predictor.shape.tags and len(
                    boxes
                ):
                    y, x = divmod(weights[predictor.shape.tags.index(tag)].argmax(), side_length)
                    for hits, point in (
                        (peaks, (np.array([x, y]) + 0.5) / side_length * size),
                        (centres, size / 2),
                    ):
                        hits[number] += (
                            ((boxes[:, :2] <= point) & (point <= boxes[:, :2] + boxes[:, 2:]))
                            .all(1)
                            .any()
                        )
                    asked[number] += 1
    print(
        f"coco, {asked.sum() / len(seeds):.0f} objects: "
        f"peak inside the box {peaks.sum() / asked.sum():.1%}, "
        f"centre {centres.sum() / asked.sum():.1%}, {_interval(peaks - centres, asked)}"
    )


def _deletion(setting: Setting) -> None:
    """How far the class probabilities move (total variation) when one sentence goes."""
    predictor = vistaray.load(setting.model("yelp-vistanet"), storage=setting.store)._predictor
    rows = [
        Row("", "", row["text"]) for row in setting.rows("yelp-vistanet") if row["split"] == "test"
    ]
    whole, attention = predictor.explain(rows)
    long, rng = (
        [n for n, seen in enumerate(attention) if len(seen.sentences) > 2],
        np.random.default_rng(0),
    )
    before, moved = whole.arrays["probabilities"][long], {}
    for kind in ("top", "random"):
        shorter = []
        for number in long:
            sentences = list(attention[number].sentences)
            del sentences[
                attention[number].overall.argmax()
                if kind == "top"
                else rng.integers(len(sentences))
            ]
            shorter.append(replace(rows[number], text="\n".join(sentences)))
        after = predictor.answer(shorter).arrays["probabilities"]
        moved[kind] = np.abs(after - before).sum(1) / 2
        print(
            f"yelp, {len(long)} reviews, without the {kind} sentence: "
            f"moved {moved[kind].mean():.3f}, label changed "
            f"{(after.argmax(1) != before.argmax(1)).mean():.1%}"
        )
    print(f"top less random: {_interval(moved['top'] - moved['random'], np.ones(len(long)))}")


def run(setting: Setting) -> None:
    side(_pointing, setting)
    side(_deletion, setting)
