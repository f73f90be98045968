"""A model is one folder in `recipes/`: adding it to a copy of the package touches no other file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import urllib3

from tests.support import ROOT, answers, folder_of, free_port, running, write_rows

SCRIPT = """
import json, vistaray
from vistaray.pipelines.runtime.cluster import Cluster
with Cluster() as cluster:
    cluster.start()
    trained = vistaray.train("toy", "words.jsonl")
    tuned = vistaray.tune("toy", "words.jsonl", trials=2, max_concurrent=1)
vistaray.predict(tuned.model_uri, "words.jsonl", output="answers.jsonl")
print(trained)
print(json.dumps([trained.to_dict(), tuned.to_dict()]))
"""


def test_a_third_model_trains_tunes_predicts_and_is_served(tmp_path):
    package = tmp_path / "source/vistaray"
    shutil.copytree(ROOT / "vistaray", package)
    shutil.copytree(Path(__file__).with_name("toy"), package / "pipelines/recipes/toy")
    sounds = {"bee": "buzz", "cow": "moo"}
    rows = [
        {"text": f"{sound} {number}", "label": animal}
        for number in range(60)
        for animal, sound in sounds.items()
    ]
    write_rows(tmp_path / "words.jsonl", rows)

    env = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    trained, tuned = json.loads(done.stdout.splitlines()[-1])
    assert "baseline: guessing" in done.stdout and tuned["trials"] == 2
    assert trained["metrics"]["test"]["accuracy"] == tuned["metrics"]["test"]["accuracy"] == 1
    predicted = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [row["label"] for row in predicted] == [row["label"] for row in rows]

    shutil.rmtree(package)  # the model carries its own copy
    model, port = folder_of(tuned["model_uri"], tmp_path / "vistaray-data"), free_port()
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    serve = ["mlflow", "models", "serve", "-m", model, "--env-manager", "local", "-p", port]
    with running(serve, env=env, cwd=tmp_path):
        answers(f"http://127.0.0.1:{port}/ping")
        request = {"dataframe_records": [{"text": "moo moo"}]}
        reply = urllib3.request("POST", f"http://127.0.0.1:{port}/invocations", json=request)
    assert reply.json()["predictions"] == [{"id": "0", "label": "cow"}]
