"""Which vistaray this is."""

import subprocess
from functools import cache
from pathlib import Path

from vistaray.pipelines.storage import digest

VERSION = "0.1.0"
PACKAGE = Path(__file__).parent.parent


@cache
def code_version() -> str:
    """The release, a digest of the source that ran and, in a checkout, the commit."""
    parts = ("jobs", "pipelines", "models")
    sources = sorted(path for part in parts for path in (PACKAGE / part).rglob("*.py"))
    described = f"{VERSION}+{digest(*(path.read_bytes() for path in sources))[:8]}"
    if not (PACKAGE.parent / ".git").exists():
        return described
    # Through a shell, a machine without git gives no output rather than an error.
    ask = "git rev-parse --short HEAD"
    commit = subprocess.run(ask, shell=True, cwd=PACKAGE, capture_output=True, text=True).stdout
    return f"{described} {commit}".strip()
