"""The folder on each node that holds a job's copy of its features."""

import os
import shutil
import tempfile


def staging_folder(job: str) -> str:
    return f"{tempfile.gettempdir()}/vistaray-{os.getuid()}-{job}"


def unstage(job: str) -> None:
    shutil.rmtree(staging_folder(job), ignore_errors=True)
