import json
import os
import subprocess
import sys
import uuid

import pytest

from tests.support import QUICK_DMAN, as_options, command, processes_marked, read_rows
from vistaray.jobs.cli import run

WATCH_SOCKETS = """
import os, sys
def watch(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        place = args[1] if event in ("socket.connect", "socket.sendto") else (args[0],)
        if isinstance(place, tuple):
            with open(os.environ["SOCKET_LOG"], "a") as log:
                print(place[0], file=log)
            if place[0] not in ("127.0.0.1", "localhost", "::1", None):
                raise OSError("the test allows only loopback")
sys.addaudithook(watch)
with open(os.environ["SOCKET_LOG"], "a") as log:
    print("started", file=log)
"""


def test_a_local_run_stays_local_prints_json_and_leaves_no_process(dman, social, store, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH_SOCKETS)
    ours = ("RAY_", "MLFLOW_", "AWS_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {
        "PYTHONPATH": str(tmp_path),
        "SOCKET_LOG": str(tmp_path / "log"),
        "HF_HUB_OFFLINE": "1",
        "TEST_MARK": uuid.uuid4().hex,
    }
    done = command(
        "train",
        "dman",
        social,
        *as_options(QUICK_DMAN),
        "--workers",
        2,
        "--name",
        "local",
        "--storage",
        store,
        "--json",
        env=env,
        cwd=tmp_path,
    )
    result = json.loads(done.stdout)
    assert (
        result["photos"] == {"encoded": 0, "cached": 183, "unreadable": 0}
        and "total" in result["seconds"]
    )
    our_notes = ("Running on this machine", "15 row(s) have no tag", "No two", "Training")
    assert all(line.startswith(our_notes) for line in done.stderr.splitlines()), done.stderr
    assert result["resources"]["train"] == {"workers": 2, "device": "cpu", "nodes": 1}
    log = (tmp_path / "log").read_text().split()
    assert log.count("started") > 4 and set(log) <= {
        "started",
        "127.0.0.1",
        "localhost",
        "::1",
        "None",
    }
    assert not processes_marked(env["TEST_MARK"])


def test_more_than_the_machine_has_is_an_error(social, tmp_path):
    done = command(
        "train",
        "dman",
        social,
        "--workers",
        999,
        "--gpus-per-worker",
        1,
        "--storage",
        tmp_path,
        expect=2,
    )
    assert "need 999 GPU(s)" in done.stderr


def test_help_and_a_dry_run_load_nothing_heavy(social, tmp_path):
    script = """
import sys
from vistaray.jobs.cli import run
assert run(["train", "--help"]) == 0 and not {"numpy", "pyarrow"} & sys.modules.keys()
assert run(["train", "dman", sys.argv[1], "--dry-run"]) == 0
assert not {"torch", "ray", "mlflow"} & sys.modules.keys()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, social], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert (
        "--gpus-per-worker" in done.stdout
        and f"{len(read_rows(social, 'train'))} train" in done.stdout
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train vistanet gone.csv", "gone.csv does not exist"),
        ("train vistanet t.csv --set epoch=3", "Did you mean 'epochs'"),
        ("train vistanet t.csv --preset papre", "Did you mean 'paper'"),
        ("train vistanet t.csv --links l.csv", "takes no --links"),
        ("train vistanet t.csv --workers two", "--workers"),
        ("train resnet t.csv", "vistanet"),
        ("predict models:/a/1 t.csv --output out.xlsx", ".jsonl"),
        ("predict models:/a/1 t.csv --output out.csv", "holds no models"),
        ("search . --tag a", "not an index"),
        ("search . --tag a --photo b", "either --tag or --photo"),
    ],
)
def test_wrong_input_exits_with_2_and_one_json_object(words, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert run([*words.split(), "--json"]) == 2
    printed = capfd.readouterr()
    assert message in printed.err and message in json.loads(printed.out)["error"]
    assert not [*tmp_path.iterdir()]
