"""Finding a training run that 0.1.0 left unfinished.

It was begun with that release's settings, and with the rows in the table's own order. So it
goes on with those, and `--fresh` trains with today's.
"""

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from vistaray.pipelines import storage
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.registry.tracking import Tracker
from vistaray.pipelines.training.resuming import MARKER

LEFT_TO_VALIDATION = "auto"  # today's default for some settings that 0.1.0 had fixed


class ReleasedRun(NamedTuple):
    key: str
    settings: dict[str, Any]
    fingerprint: str  # of its data


def _value(logged: str) -> Any:
    """MLflow keeps each setting as Python prints it."""
    try:
        return ast.literal_eval(logged)
    except (ValueError, SyntaxError):
        return logged


def released_runs(request: Request, tracker: Tracker) -> Iterator[ReleasedRun]:
    """Those that have this request's name and settings."""
    asked = dataclasses.asdict(request.config)
    files = storage.listing(f"{request.store}/runs")
    markers = [file.path for file in files if file.path.endswith(f"/{MARKER}")]
    for path in markers:
        marker = storage.read_json(path)
        if not marker or "format" in marker:
            continue
        try:
            with tracker.client(write=False) as client:
                run = client.get_run(marker["run_id"])
        except TrackingError:  # it logged to another MLflow
            continue
        if (run.info.run_name, run.data.tags.get("command")) != (request.name, "train"):
            continue
        logged = run.data.params
        settings = {name: _value(logged[name]) for name in asked if name in logged}
        if all(asked[name] in (value, LEFT_TO_VALIDATION) for name, value in settings.items()):
            yield ReleasedRun(path.split("/")[-2], settings, run.data.tags["data_fingerprint"])
