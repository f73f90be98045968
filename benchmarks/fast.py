"""The `fast` preset beside AutoGluon on small encoders, on the same MVSA rows.

AutoGluon needs other versions of our libraries, so AUTOGLUON_PYTHON names an interpreter that has
`autogluon.multimodal`.
"""

import json
import os
import subprocess
from pathlib import Path

from benchmarks.harness import Setting, side
from benchmarks.latency import in_python


def run(setting: Setting) -> None:
    if not (python := os.environ.get("AUTOGLUON_PYTHON")):
        print("Skipped: AUTOGLUON_PYTHON is not set.")
        return
    setting.model("mvsa", "fast")
    one, rate = side(in_python, setting, "mvsa", "fast", as_caller=True).value
    theirs = subprocess.check_output(
        [python, "-P", Path(__file__).with_name("autogluon_side.py")],
        input=json.dumps(setting.rows("mvsa")).encode(),
    )
    their_one, their_rate = json.loads(theirs)
    print(f"One row: {one:.1f} ms against {their_one:.1f} ms, {their_one / one:.2f}x (target 2x)")
    print(
        f"Rows a second: {rate:.0f} against {their_rate:.0f}, {rate / their_rate:.2f}x (target 2x)"
    )
