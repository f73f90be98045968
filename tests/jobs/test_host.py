"""The Python API in a program of someone else's, which has a thread of its own at work."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from vistaray.pipelines.runtime.process import SWITCHES

HOST = Path(__file__).with_name("host.py")
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")


def run_host(*words):
    environment = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    command = [sys.executable, HOST, *map(str, words)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    *lines, last = done.stdout.splitlines()
    return json.loads(last), lines, done.stderr


def test_jobs_leave_their_host_and_its_other_threads_alone(vistanet, dman, reviews, social, store):
    report, stdout, stderr = run_host(store, vistanet.model_uri, reviews, dman.model_uri, social)
    assert report["changed"] == {}
    assert report["rounds"] > 0
    expected = [f"round {number}" for number in range(report["rounds"])]
    assert report["variables"] == expected
    assert stdout == expected
    assert [line for line in stderr.splitlines() if line.startswith("round ")] == expected
    assert report["child_survived"]


def test_our_own_process_keeps_freed_memory():
    """Which also shows that the test above can see a change of the allocator."""
    report, _, _ = run_host("own")
    assert report["changed"]["allocator"] == ["maps large blocks", "keeps large blocks"]
