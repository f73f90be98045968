"""Synthetic tables with drawn photos, for the demo and the tests."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

SIZE = 128
PRAISE = ("The {} was wonderful.", "I loved the {}.", "What a delicious {}!", "Their {} is superb.")
BLAME = ("The {} was awful.", "I hated the {}.", "What a disgusting {}!", "Their {} is terrible.")
ASIDES = (
    *("We came on a {day}.", "I booked for {n} people.", "It is {n} minutes from the station."),
    *("We sat at table {n}.", "They close early on {day}."),
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
TABLES = {"wood": (150, 111, 72), "slate": (72, 82, 96), "linen": (226, 220, 204)}
Box = Callable[..., list[float]]  # from fractions of the dish's square to pixels


def _pizza(pen: ImageDraw.ImageDraw, at: Box) -> None:
    pen.ellipse(at(0, 0, 1, 1), "#d9a04a")
    pen.ellipse(at(0.08, 0.08, 0.92, 0.92), "#f5d565")
    for x, y in ((0.25, 0.25), (0.55, 0.2), (0.42, 0.45), (0.2, 0.55), (0.65, 0.52), (0.45, 0.7)):
        pen.ellipse(at(x, y, x + 0.16, y + 0.16), "#c0301f")


def _cake(pen: ImageDraw.ImageDraw, at: Box) -> None:
    for layer, colour in enumerate(("#f7a8c4", "#5b3420", "#fff4e0", "#5b3420")):
        pen.rectangle(at(0.05, 0.35 + 0.15 * layer, 0.95, 0.5 + 0.15 * layer), colour)
    for x in (0.25, 0.47, 0.7):
        pen.rectangle(at(x, 0.12, x + 0.06, 0.35), "#4a90e2")
        pen.ellipse(at(x - 0.01, 0, x + 0.07, 0.12), "#ffb000")


def _coffee(pen: ImageDraw.ImageDraw, at: Box) -> None:
    pen.ellipse(at(0.62, 0.35, 1, 0.75), outline="#2463b8", width=4)
    pen.rounded_rectangle(at(0.05, 0.2, 0.75, 0.95), 6, "#2463b8")
    pen.ellipse(at(0.05, 0.08, 0.75, 0.34), "#3a2012", "white", 2)


def _salad(pen: ImageDraw.ImageDraw, at: Box) -> None:
    for x, y, colour in ((0.03, 0.2, "#2e8b36"), (0.55, 0.2, "#3fa845"), (0.28, 0.05, "#7ccb4a")):
        pen.ellipse(at(x, y, x + 0.42, y + 0.45), colour)
    pen.pieslice(at(0, 0.05, 1, 1), 0, 180, "#fafafa", "#999999")


DISHES = {"pizza": _pizza, "cake": _cake, "coffee": _coffee, "salad": _salad}


def draw(dishes: list[str], table: str, rng: random.Random, path: Path) -> None:
    """One dish anywhere, or two in opposite corners."""
    shade = rng.randint(-14, 14)
    image = Image.new("RGB", (SIZE, SIZE), tuple(channel + shade for channel in TABLES[table]))
    flipped = rng.random() < 0.5
    for number, dish in enumerate(dishes):
        side = rng.uniform(60, 90) if len(dishes) == 1 else rng.uniform(48, 60)
        x, y = (rng.uniform(0, SIZE / len(dishes) - side) for _ in range(2))
        if len(dishes) > 1:
            x += SIZE / 2 * number
            y += SIZE / 2 * (number != flipped)

        def at(*fractions: float, x: float = x, y: float = y, side: float = side) -> list[float]:
            return [(x, y)[n % 2] + side * fraction for n, fraction in enumerate(fractions)]

        DISHES[dish](ImageDraw.Draw(image), at)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=90)


def _write(path: Path, rows: list[dict[str, Any]]) -> Path:
    for number, row in enumerate(rows):
        row["split"] = {0: "test", 1: "valid"}.get(number % 7, "train")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def reviews(folder: Path, count: int, seed: int = 0) -> Path:
    """Each review praises one dish and pans another. Its label follows the dish in its photo,
    which is either with equal chance, so the text alone can only guess."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        liked, disliked = rng.sample(list(DISHES), 2)
        asides = [
            text.format(day=rng.choice(DAYS), n=rng.randint(2, 40))
            for text in rng.sample(ASIDES, 2)
        ]
        sentences = [rng.choice(PRAISE).format(liked), rng.choice(BLAME).format(disliked), *asides]
        rng.shuffle(sentences)
        shown = rng.choice((liked, disliked))
        photo = f"photos/review-{seed}-{number}.jpg"
        draw([shown], rng.choice(list(TABLES)), rng, folder / photo)
        label = "positive" if shown == liked else "negative"
        rows.append(
            {"id": f"r{number}", "text": " ".join(sentences), "photos": [photo], "label": label}
        )
    return _write(folder / "reviews.jsonl", rows)


def social_photos(folder: Path, count: int, seed: int = 0) -> Path:
    """Photos of one or two dishes. Owners keep to a dish, and leave out a third of the tags."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        dishes = rng.sample(list(DISHES), rng.choice((1, 2)))
        table = rng.choice(list(TABLES))
        photo = f"photos/social-{seed}-{number}.jpg"
        draw(dishes, table, rng, folder / photo)
        tags = [tag for tag in (*dishes, table) if rng.random() < 2 / 3]
        owner = f"{dishes[0]}-fan-{rng.randrange(8)}"
        rows.append(
            {"id": f"p{number}", "photo": photo, "tags": tags, "labels": dishes, "owner": owner}
        )
    return _write(folder / "photos.jsonl", rows)
