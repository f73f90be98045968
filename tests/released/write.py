"""Writes what a release stores, as small as it can be, into an archive beside this file.

Run it once for each release, with that release's vistaray on the path. The data is synthetic, the
photos are ready-made features, and the text encoder has random weights.
"""

import json
import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import BertConfig, BertModel, BertTokenizer

import vistaray
from vistaray.models.dman import classifier
from vistaray.pipelines.training.job import Job
from vistaray.pipelines.training.worker import work

# A store records where it was made. The tests open it somewhere else.
FOLDER = Path(f"/tmp/vistaray-{vistaray.__version__}")
ROWS = 40
WORDS = ["good", "bad", "food", "wine", "view", "sky", "sea", "tree", "the", "was", "."]
SMALL = {"epochs": 3, "min_steps": 0, "batch_size": 8, "hidden_size": 4}
REVIEWS = SMALL | {"attention_size": 4}
PHOTOS = SMALL | {"second_size": 4, "classifier": "full"}
RUNS = {
    "vistanet-default": {"set": REVIEWS | {"text_encoders": "encoder", "heads": 2}},
    "vistanet-paper": {"preset": "paper", "set": REVIEWS | {"word_size": 4}},
    "dman-default": {"link_by": "owner", "set": PHOTOS | {"tag_encoder": "encoder"}},
    "dman-paper": {"link_by": "owner", "preset": "paper", "set": PHOTOS},
}


def write_encoder():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained("encoder")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 128}
    config = BertConfig(vocab_size=len(tokens), num_hidden_layers=1, num_attention_heads=1, **sizes)
    BertModel(config).save_pretrained("encoder")


def write_tables():
    rng = np.random.default_rng(0)
    Path("features").mkdir()
    with open("vistanet.jsonl", "w") as reviews, open("dman.jsonl", "w") as photos:
        for number in range(ROWS):
            row = {"id": f"r{number}", "split": {0: "test", 1: "valid"}.get(number % 5, "train")}
            whole, regions = f"features/whole-{number}.npy", f"features/regions-{number}.npy"
            np.save(whole, rng.normal(size=6).astype(np.float16))
            np.save(regions, rng.normal(size=(4, 6)).astype(np.float16))
            text = " ".join(" ".join(rng.choice(WORDS[:-1], 4)) + "." for _ in range(2))
            review = {"text": text, "photos": [whole], "label": 1 + number % 3}
            print(json.dumps(row | review), file=reviews)
            tags = rng.choice(["sky", "sea", "tree", "food"], 2, replace=False).tolist()
            photo = {"photo": regions, "tags": tags, "labels": tags[:1], "owner": number % 7}
            print(json.dumps(row | photo), file=photos)


def mostly_zero(*sizes, build=classifier.three_layers):
    """The label classifier's width is fixed. Units that start at zero stay so, and compress."""
    layers = build(*sizes)
    first, second, last = (layer for layer in layers if isinstance(layer, torch.nn.Linear))
    with torch.no_grad():
        for before, after in ((first, second), (second, last)):
            before.weight[4:] = before.bias[4:] = after.weight[:, 4:] = 0
    return layers


def train_one_epoch(job, plan, run=None):
    def stop(progress):
        if progress["history"]:
            run.log_curves(progress["history"])
            raise KeyboardInterrupt

    work(plan, stop)


def train(job, plan, run=None):
    """In this process, where the patches hold."""
    return work(plan, lambda progress: None)


def write_store():
    for name, options in RUNS.items():
        model = name.partition("-")[0]
        table = f"{model}.jsonl"
        uri = vistaray.train(model, table, name=name, **options).model_uri
        vistaray.predict(uri, table, output=f"answers/{name}.jsonl")
        with patch.object(Job, "train", train_one_epoch), suppress(KeyboardInterrupt):
            vistaray.train(model, table, name=f"{name}-unfinished", **options)
    vistaray.index("models:/dman-default/1", "dman.jsonl", output="index")
    hits = {
        "tag": vistaray.search("index", tag="sky").results,
        "photo": vistaray.search("index", photo="features/regions-3.npy").results,
    }
    Path("answers/search.json").write_text(json.dumps(hits))
    Path("runs.json").write_text(json.dumps(RUNS))


def without_source(member):
    """Each model carries a copy of the release's source, which git holds already."""
    member.uname = member.gname = ""
    return None if "/model/code" in member.name else member


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name(f"{vistaray.__version__}.tar.xz")
    FOLDER.mkdir()
    os.chdir(FOLDER)
    write_encoder()
    write_tables()
    with patch.object(classifier, "three_layers", mostly_zero), patch.object(Job, "train", train):
        write_store()
    with tarfile.open(archive, "w:xz") as file:
        file.add(".", filter=without_source)
    shutil.rmtree(FOLDER)
