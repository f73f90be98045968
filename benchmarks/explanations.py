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

SEEDS = (0, 1, 2)
RESAMPLES = 1000
PHOTOS_AT_ONCE = 16  # each has a map for every tag
TAG_OF_OBJECT = {"person": "people"}  # where COCO's name is not MIRFLICKR's tag


def _interval(differences: np.ndarray, weights: np.ndarray) -> str:
    """The mean difference, with its 95% bootstrap interval."""
    count = len(differences)
    samples = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    low, high = np.percentile(differences[samples].sum(1) / weights[samples].sum(1), [2.5, 97.5])
    return f"{differences.sum() / weights.sum():+.3f} ({low:+.3f} to {high:+.3f})"


def _inside(point: np.ndarray, boxes: np.ndarray) -> bool:
    """Whether any of the boxes, given as x, y, width and height, holds the point."""
    corners = boxes[:, :2]
    return bool(((corners <= point) & (point <= corners + boxes[:, 2:])).all(1).any())


def _peak(weights: np.ndarray, size: np.ndarray) -> np.ndarray:
    """In pixels, the middle of the region with the most weight."""
    regions_across = math.isqrt(len(weights))
    y, x = divmod(weights.argmax(), regions_across)
    return (np.array([x, y]) + 0.5) / regions_across * size


def _pointing(setting: Setting) -> None:
    """For each photo and each of its objects that is a tag: is the map's peak inside such a box?"""
    photos = setting.rows("coco")
    peaks = np.zeros(len(photos))
    centres = np.zeros(len(photos))
    asked = np.zeros(len(photos))
    for seed in SEEDS:
        model = setting.model("mirflickr", seed=seed)
        predictor = vistaray.load(model, storage=setting.store)._predictor
        tags = predictor.shape.tags
        rows = batched((Row("", "", photos=(photo["photo"],)) for photo in photos), PHOTOS_AT_ONCE)
        maps = (one for chunk in rows for one in predictor.answer(chunk, maps=True).arrays["maps"])
        for number, (photo, by_tag) in enumerate(zip(photos, maps, strict=True)):
            size = np.array(Image.open(photo["photo"]).size)
            for name in photo["tags"]:
                tag = TAG_OF_OBJECT.get(name, name)
                boxes = np.array([box["xywh"] for box in photo["boxes"] if box["tag"] == name])
                if tag in tags and len(boxes):
                    peaks[number] += _inside(_peak(by_tag[tags.index(tag)], size), boxes)
                    centres[number] += _inside(size / 2, boxes)
                    asked[number] += 1
    print(
        f"coco, {asked.sum() / len(SEEDS):.0f} objects: "
        f"peak inside the box {peaks.sum() / asked.sum():.1%}, "
        f"centre {centres.sum() / asked.sum():.1%}, {_interval(peaks - centres, asked)}"
    )


def _deletion(setting: Setting) -> None:
    """How far the class probabilities move (total variation) when one sentence goes."""
    predictor = vistaray.load(setting.model("yelp-vistanet"), storage=setting.store)._predictor
    reviews = setting.rows("yelp-vistanet")
    rows = [Row("", "", review["text"]) for review in reviews if review["split"] == "test"]
    whole, attention = predictor.explain(rows)
    long = [number for number, review in enumerate(attention) if len(review.sentences) > 2]
    before = whole.arrays["probabilities"][long]
    rng = np.random.default_rng(0)
    moved = {}
    for kind in ("top", "random"):
        shorter = []
        for number in long:
            weights = attention[number].overall
            sentences = list(attention[number].sentences)
            del sentences[weights.argmax() if kind == "top" else rng.integers(len(sentences))]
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
