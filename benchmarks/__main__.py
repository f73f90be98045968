"""python -m benchmarks --data FOLDER [NAME...]"""

import argparse
import importlib
from pathlib import Path

from benchmarks.harness import Setting

NAMES = (
    *("extraction", "vistanet_epoch", "dman_epoch", "sweep", "prediction", "fast", "latency"),
    *("kernels", "allocator", "search", "scale", "large", "accuracy", "explanations"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True, help="holds mvsa, mirflickr, coco...")
    parser.add_argument("--storage", type=Path, default=Path("vistaray-data/benchmarks"))
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(NAMES)}")
    given = parser.parse_args()
    for name in given.names or NAMES:
        print(f"== {name}", flush=True)
        importlib.import_module(f"benchmarks.{name}").run(
            Setting(given.data.resolve(), given.storage.resolve())
        )
