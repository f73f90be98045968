"""Which vistaray this is."""

import hashlib
import subprocess
from functools import cache
from pathlib import Path

VERSION = "0.2.0"
PACKAGE = Path(__file__).parents[2]


@cache
def code_version() -> str:
    """The release, a digest of the source that ran and, in a checkout, the commit."""
    parts = ("jobs", "pipelines", "models")
    sources = sorted(path for part in parts for path in (PACKAGE / part).rglob("*.py"))
    source = b"".join(path.read_bytes() for path in sources)
    described = f"{VERSION}+{hashlib.sha256(source).hexdigest()[:8]}"
    if not (PACKAGE.parent / ".git").exists():
        return described
    # Through a shell, a machine without git gives no output rather than an error.
    ask = "git rev-parse --short HEAD"
    commit = subprocess.run(ask, shell=True, cwd=PACKAGE, capture_output=True, text=True).stdout
    return f"{described} {commit}".strip()
