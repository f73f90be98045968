"""Tune's experiment folder, kept in the store as one file.

Left to itself, Tune saves every ten seconds, overwrites its files in place, and starts afresh
without an error if it cannot read them. So it works in a folder on the driver, which goes to the
store, whole or not at all, whenever a trial begins or ends.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from pyarrow.fs import LocalFileSystem
from ray import tune
from ray.tune.execution.tune_controller import TuneController

from vistaray.models.errors import VistarayError
from vistaray.pipelines import storage
from vistaray.pipelines.tuning.spaces import Space


class Experiment:
    def __init__(self, folder: str, archive: str) -> None:
        self.folder = Path(folder)
        self.archive = archive
        self.resumes = False
        self.scheduler_file = str(self.folder / "scheduler.pickle")

    def fetch(self) -> bool:
        """Unpack what an earlier run of this sweep saved, and say whether there was any."""
        shutil.rmtree(self.folder, ignore_errors=True)
        if not storage.is_file(self.archive):
            return False
        try:
            with storage.local(self.archive) as copy, ZipFile(copy) as archive:
                archive.extractall(self.folder)
        except BadZipFile:
            raise self.unreadable() from None
        self.resumes = True
        return True

    def restored_tuner(
        self, trainable: Callable[[dict[str, Any]], None], space: Space
    ) -> tune.Tuner:
        try:
            return tune.Tuner.restore(
                str(self.folder), trainable, param_space=space, storage_filesystem=LocalFileSystem()
            )
        except Exception as error:  # a pickle from other code can fail in any way
            raise self.unreadable() from error

    def restore_scheduler(self, controller: TuneController) -> None:
        """`Tuner.restore` brings back the trials and the searcher, but not what ASHA has seen."""
        controller.scheduler_alg.restore(self.scheduler_file)

    def save(self, controller: TuneController) -> None:
        controller.checkpoint(force=True, wait=True)
        controller.scheduler_alg.save(self.scheduler_file)
        with (
            storage.publishing(self.archive) as draft,
            ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for path in self.folder.rglob("*"):
                archive.write(path, path.relative_to(self.folder))

    def unreadable(self) -> VistarayError:
        return VistarayError(
            f"The sweep in {self.archive} cannot be resumed: the file is damaged, or other "
            "versions of vistaray, Ray or Optuna wrote it. Add --fresh to start again."
        )


def set_limits(controller: TuneController, count: int, at_once: int) -> None:
    """`Tuner.restore` keeps the first run's number of trials, and of trials at once."""
    generator = controller.search_alg
    generator.set_state(generator.get_state() | {"total_samples": count})
    generator.searcher.set_max_concurrency(at_once)
    controller.update_max_pending_trials(at_once)
