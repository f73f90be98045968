"""The errors that vistaray raises on purpose. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class VistarayError(Exception):
    """The job cannot go on, for the reason that the message gives. The command exits with 1."""


class InputError(VistarayError, ValueError):
    """A file, row or setting is wrong. The command exits with 2."""


class DivergedError(VistarayError):
    """The training loss stopped being a finite number."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known words, or some of them if none is near."""
    choices = list(known)
    if near := difflib.get_close_matches(word, choices, n=3):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from: {', '.join(choices[:40])}{', ...' if len(choices) > 40 else ''}."
