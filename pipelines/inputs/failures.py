"""Counting and listing the photos that could not be read, and stopping a job that has too many."""

import csv
import io
from collections.abc import Sequence

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import web
from vistaray.pipelines.inputs.hosts import NO_ANSWER
from vistaray.pipelines.inputs.photos import says_missing
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.storage.outputs import spreadsheet_safe

ALWAYS_TOLERATED = 8  # so that a few bad photos do not stop a small table


class Failures:
    """The photos that could not be read, of `total`. Too many of them stop the job."""

    def __init__(self, total: int, max_share: float, store: str | None) -> None:
        self.total = total
        self.max_share = max_share
        self.store = store
        self.reasons: dict[str, str] = {}
        self.count = 0
        self._excused = 0

    @property
    def missing(self) -> set[str]:
        return {address for address, reason in self.reasons.items() if says_missing(reason)}

    def add(self, reasons: Sequence[tuple[str, str]]) -> None:
        unanswered = [address for address, reason in reasons if reason.startswith(NO_ANSWER)]
        web.hosts.check_still_there(unanswered)
        self.reasons.update(reasons)
        self.count += len(reasons)
        if not self.too_many(self.max_share):
            return
        if 2 * sum(reason.startswith(NO_ANSWER) for reason in self.reasons.values()) > self.count:
            raise storage.OutageError(
                f"Stopped: {self._summary()} Run the same command again once their server "
                "answers. If it is gone for good, raise --max-unreadable."
            )
        raise InputError(
            f"Stopped: {self._summary()} Paths are taken from the table's folder. If this "
            "many failures are expected, raise --max-unreadable."
        )

    def excuse(self, reasons: Sequence[tuple[str, str]]) -> None:
        """These are counted and listed too, but bring the job no nearer to stopping."""
        self._excused += len(reasons)
        self.add(reasons)

    def too_many(self, share: float) -> bool:
        everything = self.count == self.total > 2 and share < 1
        return everything or self.count - self._excused > max(ALWAYS_TOLERATED, share * self.total)

    def _summary(self) -> str:
        address, reason = next(iter(self.reasons.items()))
        summary = f"{self.count:,} of {self.total:,} photos could not be read, such as "
        summary += f"{storage.redacted(address)} ({reason})."
        if self.store is None:
            return summary
        listed = io.StringIO()
        lines = [(spreadsheet_safe(storage.redacted(a)), why) for a, why in self.reasons.items()]
        csv.writer(listed).writerows([("photo", "reason"), *lines])
        path = f"{self.store}/unreadable/{storage.digest(*sorted(self.reasons))[:12]}.csv"
        try:
            storage.write_bytes(path, listed.getvalue().encode(errors="backslashreplace"))
        except OSError as error:  # a read-only store is no reason to lose a prediction
            return f"{summary} Their list could not be saved: {error}"
        return f"{summary} They are listed in {path}."

    def report(self) -> None:
        if self.reasons:
            note(self._summary())
