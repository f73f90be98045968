"""vistaray demo"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from vistaray.jobs.explain import explain
from vistaray.jobs.index import index
from vistaray.jobs.load import load
from vistaray.jobs.options import StorageOptions, store_of, verb
from vistaray.jobs.results import Block, Result
from vistaray.jobs.search import Search, search
from vistaray.jobs.train import Training, train
from vistaray.pipelines import storage

REVIEWS = 490
PHOTOS = 420
TAG = "pizza"  # to search for
ROWS_SHOWN = 5


@dataclass(repr=False)
class Demo(Result):
    vistanet: Training
    dman: Training
    predictions: list[dict[str, Any]]
    search: Search
    shown: list[list[str]]  # what each photo found really shows
    pages: list[str]

    def blocks(self) -> list[Block]:
        predicted = [
            (r["text"], r["truth"], r["label"], r["probabilities"][r["label"]])
            for r in self.predictions
        ]
        found = [
            (hit["id"], hit["score"], ", ".join(dishes))
            for hit, dishes in zip(self.search.results, self.shown, strict=True)
        ]
        return [
            "VistaNet, on synthetic reviews whose label follows the dish in the photo",
            *self.vistanet.blocks()[:2],
            [("review", "label", "predicted", "probability"), *predicted],
            "DMAN, on synthetic photos",
            *self.dman.blocks()[:2],
            [(f"search for {TAG}", "score", "shows"), *found],
            "See why they answered:",
            *(f"  {page}" for page in self.pages),
            "Try next:",
            *(f"  {command}" for command in (self.vistanet.next[0], *self.dman.next[2:])),
        ]


def _test_rows(table: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, table.read_text().splitlines())
    return [row for row in rows if row["split"] == "test"]


@verb
def demo(**options: Unpack[StorageOptions]) -> Demo:
    """Train both models on a small synthetic set, and show what they can do."""
    from vistaray.pipelines.inputs import synthetic
    from vistaray.pipelines.runtime.cluster import Cluster

    store = store_of(options, written=True)
    folder = f"{store}/demo"
    storage.check_writable(store)
    with tempfile.TemporaryDirectory(prefix="vistaray-") as scratch:
        reviews = _test_rows(synthetic.reviews(Path(scratch), REVIEWS))
        photos = _test_rows(synthetic.social_photos(Path(scratch), PHOTOS))
        storage.copy_folder(scratch, folder)
    with Cluster(store) as cluster:  # one Ray session serves both
        cluster.start()
        vistanet = train("vistanet", f"{folder}/reviews.jsonl", name="demo-vistanet", storage=store)
        dman = train(
            "dman", f"{folder}/photos.jsonl", link_by="owner", name="demo-dman", storage=store
        )

    reviews = [row | {"photos": f"{folder}/{row['photos'][0]}"} for row in reviews]
    photos = [row | {"photo": f"{folder}/{row['photo']}"} for row in photos]

    model = load(vistanet.model_uri, storage=store)
    answers = model.predict(reviews[:ROWS_SHOWN]).to_dict("records")
    predictions = [
        {"text": row["text"], "truth": row["label"], **answer, "note": None}
        for row, answer in zip(reviews, answers, strict=False)
    ]
    explained = explain(vistanet.model_uri, reviews, output=f"{folder}/reviews.html", storage=store)
    storage.remove(f"{folder}/index")
    index(dman.model_uri, photos, output=f"{folder}/index", storage=store)
    found = search(f"{folder}/index", tag=TAG, top=ROWS_SHOWN, html=f"{folder}/search.html")
    dishes = {row["id"]: row["labels"] for row in photos}
    return Demo(
        vistanet,
        dman,
        predictions,
        found,
        [dishes[hit["id"]] for hit in found.results],
        [explained.output, f"{folder}/search.html"],
    )
