"""A job's folder in the store, by which the same command finds its unfinished work."""

import json
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vistaray.pipelines import storage
from vistaray.pipelines.recipes.prepared import Prepared
from vistaray.pipelines.registry.tracking import Run, Tracker
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.runtime.release import code_version
from vistaray.pipelines.storage.claims import Claim, TakenError, claimed
from vistaray.pipelines.storage.scratch import staging_folder

FORMAT = 2  # of the marker. That of 0.1.0 holds only "run_id"
MARKER = "run.json"
KEPT_MODEL = "model"  # a trained model that could not be registered


def job_key(
    name: str, settings: Mapping[str, Any], purpose: Sequence[object], data: Prepared
) -> str:
    """The same command on the same data gets the same key, and a changed one never does."""
    described = json.dumps([FORMAT, name, settings, *purpose])
    return storage.digest(described, data.identity)[:16]


@dataclass(frozen=True)
class RunFolder:
    key: str
    path: str
    claim: Claim

    def run_id(self) -> str | None:
        """Of the MLflow run that an earlier attempt logged to."""
        marker = storage.read_json(f"{self.path}/{MARKER}")
        return marker and marker["run_id"]

    def remember(self, run: Run) -> None:
        """A marker that is there keeps its format, which says how its folder was named."""
        path = f"{self.path}/{MARKER}"
        marker = storage.read_json(path) or {"format": FORMAT}
        storage.write_json(path, marker | {"run_id": run.id})

    def start_over(self, tracker: Tracker) -> None:
        """Forget the earlier attempt. A model that it kept stays until a new one is registered."""
        run_id = self.run_id()
        if run_id:
            Run(tracker, run_id).abandon("KILLED")
        inside = (entry.path.removeprefix(f"{self.path}/") for entry in storage.listing(self.path))
        for name in {path.partition("/")[0] for path in inside} - {KEPT_MODEL}:
            storage.remove(f"{self.path}/{name}")


@contextmanager
def claimed_folder(store: str, key: str) -> Iterator[RunFolder]:
    """While the very same job is running, here or elsewhere, this one takes another folder."""
    for copy in count():
        name = f"{key}-{copy}" if copy else key
        with ExitStack() as held:
            try:
                # The lock ends with its process, so a job that was killed here resumes at once.
                lock = FileLock(f"{staging_folder(name)}.lock", timeout=0)
                held.enter_context(lock)
                held.callback(Path(lock.lock_file).unlink, missing_ok=True)
                here = f"{socket.gethostname()}:{lock.lock_file}"
                claim = held.enter_context(claimed(f"{store}/runs/{name}.claim", here))
            except (Timeout, TakenError):
                continue
            yield RunFolder(name, f"{store}/runs/{name}", claim)
            return


def record_code_version(run: Run) -> str:
    """Every version of the code that has worked on a run, in order, which becomes its tag."""
    with run.tracker.client(write=False) as client:
        recorded = client.get_run(run.id).data.tags.get("code_version", "")
    today = code_version()
    last = recorded.rpartition(", then ")[2]
    if last.split()[:1] == today.split()[:1]:  # a commit that changes no source does not count
        return recorded
    note(
        f"This run was begun by vistaray {recorded}, and goes on under {today}. "
        "Its model will record both. To start over, add --fresh."
    )
    run.tag({"code_version": f"{recorded}, then {today}"})
    return f"{recorded}, then {today}"
