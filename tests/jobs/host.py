"""A program for test_host.py. It calls vistaray, and prints what changed in its process."""

import ctypes
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings

import torch

import vistaray
from vistaray.pipelines.runtime.process import NOISY_LOGGERS, own_process

PREFIX = "HOSTS_OWN_"


class MallInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 3), ("mapped", ctypes.c_int), ("after", ctypes.c_int * 6))


def allocator():
    """By default glibc gives each block of over 32 MB a mapping of its own."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallInfo
    before = mallinfo().mapped
    blocks = [torch.empty(1 << 28, dtype=torch.uint8) for _ in range(4)]
    return "maps large blocks" if mallinfo().mapped > before and blocks else "keeps large blocks"


def state():
    variables = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    return variables | {
        "allocator": allocator(),
        "collector": gc.get_threshold(),
        "folder": os.getcwd(),
        "log levels": [logging.getLogger(name).level for name in ("", *NOISY_LOGGERS)],
        "log handlers": repr(logging.root.handlers),
        "signals": [repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
        "streams": [id(sys.stdout), id(sys.stderr)],
        "torch's random state": hash(torch.get_rng_state().numpy().tobytes()),
        "torch's threads": torch.get_num_threads(),
        "warning filters": [*map(repr, warnings.filters)],
    }


class Neighbour(threading.Thread):
    """Sets a variable and prints, round after round. Once Ray is up, it starts a child process."""

    def __init__(self):
        super().__init__(daemon=True)
        self.stop = threading.Event()
        self.rounds = 0
        self.child = None

    def run(self):
        while not self.stop.wait(0.2):
            words = f"round {self.rounds}"
            os.environ[f"{PREFIX}{self.rounds}"] = words
            print(words)
            os.write(2, f"\n{words}\n".encode())
            self.rounds += 1
            ray_is_up = getattr(sys.modules.get("ray"), "is_initialized", bool)
            if self.child is None and ray_is_up():
                self.child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)


def call_vistaray(store, vistanet, reviews, dman, social):
    rows = [{"text": f"word {number}", "label": number % 2} for number in range(5)]
    vistaray.train("vistanet", rows, preset="paper", set={"epochs": 1}, name="host", storage=store)
    for uri, table in ((vistanet, reviews), (dman, social)):
        vistaray.load(uri, storage=store).predict(table)
        vistaray.evaluate(uri, table, storage=store)


if __name__ == "__main__":
    before = state()
    neighbour = Neighbour()
    neighbour.start()
    if sys.argv[1:] == ["own"]:
        own_process()
    else:
        call_vistaray(*sys.argv[1:])
    neighbour.stop.set()
    neighbour.join()
    after = state()
    names = [name for name in before | after if before.get(name) != after.get(name)]
    report = {
        "changed": {name: [before.get(name), after.get(name)] for name in names},
        "rounds": neighbour.rounds,
        "variables": [value for name, value in os.environ.items() if name.startswith(PREFIX)],
        "child_survived": bool(neighbour.child) and neighbour.child.poll() is None,
    }
    print(json.dumps(report))
