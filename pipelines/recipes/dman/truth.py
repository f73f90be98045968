"""What rows say of their photos, numbered for a model that may not know all of it."""

from collections.abc import Sequence

from vistaray.models.dman.scores import Truth
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inputs import targets
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.runtime.console import note


def number_labels(rows: Sequence[Row], labels: Sequence[str]) -> tuple[Ragged, list[str]]:
    """Each row's labels, and those that are not among a model's `labels`: they are numbered on."""
    known = {name.casefold(): number for number, name in enumerate(labels)}
    given = [targets.labels_of(row, known) for row in rows]
    unseen = sorted({name for names in given for name in names} - known.keys())
    numbers = known | {name: number for number, name in enumerate(unseen, len(labels))}
    return Ragged.of([numbers[name] for name in names] for names in given), unseen


def note_unseen_labels(unseen: Sequence[str], labels: Sequence[str]) -> None:
    if unseen and labels:
        note(
            f"{len(unseen):,} label(s) were never seen in training, such as {unseen[0]!r}. "
            "They count as mistakes."
        )
    elif unseen:
        note("No training row had a label, so the model gives none, and there is no map.")


def truth_of(rows: Sequence[Row], tags: Sequence[str], labels: Sequence[str]) -> Truth:
    """For a model with these tags and labels."""
    tag_flags = targets.tag_numbers(rows, tags).flags(len(tags))
    label_numbers, unseen = number_labels(rows, labels)
    label_names = [*labels, *unseen]
    return Truth(tags, tag_flags, label_names, label_numbers.flags(len(label_names)))
