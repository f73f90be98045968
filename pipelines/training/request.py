"""What a user asks `train`, `tune` or `compare` to work on."""

import re
from dataclasses import dataclass
from typing import Any

from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inputs import links, splits, targets
from vistaray.pipelines.inputs.tables import Reading, Row, columns_for, read_rows


@dataclass(frozen=True)
class Request:
    table: Any
    config: Any
    reading: Reading
    store: str
    name: str
    links: Any = None
    link_by: str | None = None
    workers: int = 1
    gpus_per_worker: float | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w. -]{0,200}", self.name):
            raise InputError(
                f"--name {self.name!r} may hold only letters, digits, spaces and . _ -"
            )
        if self.links is not None and self.link_by:
            raise InputError("Give --links or --link-by, not both.")
        if self.config.model != "dman" and (self.links is not None or self.link_by):
            raise InputError("--links and --link-by are for dman.")

    def read(self) -> tuple[list[Row], Ragged | None]:
        """The rows and, for DMAN, their groups of linked rows. Whatever can be found wrong without
        the photos is found here, before any is read."""
        columns = columns_for(self.config.model, self.reading, True, self.link_by)
        rows = read_rows(self.table, columns, self.reading.encoding)
        reviews = self.config.model == "vistanet"
        if reviews:
            rows = targets.labelled(rows)
            for row in rows:
                row.photos = row.photos[: self.config.max_photos]
        sides = splits.assign(rows, {photo: photo for row in rows for photo in row.photos})
        train = [row for row, side in zip(rows, sides, strict=True) if side == "train"]
        if reviews:
            targets.classes_of(train)
            return rows, None
        targets.common_tags(train, 1)
        if self.links is not None:
            return rows, links.from_table(self.links, rows, self.reading)
        return rows, links.from_column(rows) if self.link_by else links.from_rare_tags(rows)
