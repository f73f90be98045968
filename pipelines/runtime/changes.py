"""Undoing what a job changed in its caller's process, and nothing that another thread changed.

Comparing the process before and after a job cannot tell whose a change was. So while a job runs,
the few functions that make such changes are wrapped, to note which thread calls them.
"""

import gc
import logging
import os
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _remove_filter(entry: tuple) -> None:
    filters: Any = warnings.filters  # a list, though it is typed as read-only
    if entry in filters:
        filters.remove(entry)


class Changes:
    """Within the block, notes the changes to environment variables, warning filters, the garbage
    collector's thresholds and the levels of `loggers` that are made while `ours()` holds. At its
    end they are undone, except where another thread has had the last word."""

    def __init__(self, ours: Callable[[], bool], loggers: Collection[str]) -> None:
        self.ours = ours
        self.loggers = loggers
        self.undo: dict[object, Callable[[], None]] = {}
        self.wrappers = ExitStack()

    def __enter__(self) -> None:
        # Python documents that every change to `os.environ` calls one of the first two.
        self._wrap(os, "putenv", self._change_variable)
        self._wrap(os, "unsetenv", self._change_variable)
        self._wrap(warnings, "simplefilter", self._add_filter)
        self._wrap(warnings, "filterwarnings", self._add_filter)
        self._wrap(logging.Logger, "setLevel", self._set_level)
        self._wrap(gc, "set_threshold", self._set_threshold)

    def __exit__(self, *error: object) -> None:
        """`ours()` must no longer hold, or undoing a change would be noted as one."""
        with self.wrappers:
            while self.undo:
                _, undo = self.undo.popitem()
                undo()

    def _wrap(self, owner: object, name: str, through: Callable[..., None]) -> None:
        real = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> None:
            through(real, *args, **kwargs)

        setattr(owner, name, wrapper)
        self.wrappers.callback(setattr, owner, name, real)

    def _note(self, what: object, undo: Callable[[], None]) -> None:
        if self.ours():
            self.undo.setdefault(what, undo)  # the first change knows the caller's value
        else:
            self.undo.pop(what, None)

    def _change_variable(self, real: Callable[..., None], key: str | bytes, *value: Any) -> None:
        name = os.fsdecode(key)
        before = os.environ.get(name)
        real(key, *value)
        self._note(("variable", name), partial(set_variable, name, before))

    def _add_filter(self, real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before = list(warnings.filters)
        real(*args, **kwargs)
        for entry in list(warnings.filters):
            if entry not in before:
                self._note(("filter", entry), partial(_remove_filter, entry))

    def _set_level(self, real: Callable[..., None], logger: logging.Logger, level: Any) -> None:
        if logger.name in self.loggers:
            self._note(("level", logger.name), partial(real, logger, logger.level))
        real(logger, level)

    def _set_threshold(self, real: Callable[..., None], *thresholds: int) -> None:
        self._note("thresholds", partial(real, *gc.get_threshold()))
        real(*thresholds)
