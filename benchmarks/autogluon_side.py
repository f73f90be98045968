"""AutoGluon's half of `fast`, run by an interpreter that has it. Rows in on stdin, times out."""

import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout

import pandas as pd
from autogluon.multimodal import MultiModalPredictor

SMALL_ENCODERS = {
    "model.hf_text.checkpoint_name": "sentence-transformers/all-MiniLM-L6-v2",
    "model.timm_image.checkpoint_name": "mobilenetv3_large_100.ra_in1k",
    "model.hf_text.text_trivial_aug_maxscale": 0,  # it would download word lists
    "optim.max_epochs": 1,
    "optim.top_k": 1,
    "env.num_workers": 0,
}


def main() -> None:
    frame = pd.DataFrame(
        {"text": row["text"], "photo": row["photos"][0], "label": row["label"]}
        for row in json.load(sys.stdin)
    )
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        # Its speed does not depend on how long it has trained.
        predictor = MultiModalPredictor("label", path=f"{folder}/model", verbosity=0)
        predictor.fit(frame[-100:], hyperparameters=SMALL_ENCODERS)

        def seconds(rows: pd.DataFrame, realtime: bool) -> float:
            started = time.perf_counter()
            predictor.predict_proba(rows.drop(columns="label"), realtime=realtime)
            return time.perf_counter() - started

        one = statistics.median(seconds(frame[n : n + 1], True) for n in range(60))
        many = min(seconds(frame[100:600], realtime) for realtime in (False, True))
    print(json.dumps([1000 * one, 500 / many]))


if __name__ == "__main__":
    main()
