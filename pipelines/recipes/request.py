"""What a user asks `train`, `tune` or `compare` to work on."""

import re
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic

from vistaray.models.config import ConfigT
from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged
from vistaray.pipelines.inputs.records import Table
from vistaray.pipelines.inputs.tables import Reading, Row, read_rows
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.recipes.base import Recipe
from vistaray.pipelines.runtime.capacity import Compute


@dataclass
class Examples:
    """The rows to learn from."""

    rows: list[Row]
    links: Ragged | None = None  # groups of rows that are all linked to each other


@dataclass(frozen=True)
class Request(Generic[ConfigT]):
    table: Table
    config: ConfigT
    reading: Reading
    store: str
    name: str
    links: "Table | None" = None
    link_by: str | None = None
    compute: Compute = field(default_factory=Compute)
    fresh: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w. -]{0,200}", self.name):
            raise InputError(
                f"--name {self.name!r} may hold only letters, digits, spaces and . _ -"
            )
        if self.links is not None and self.link_by:
            raise InputError("Give --links or --link-by, not both.")
        if not self.recipe.takes_links and (self.links is not None or self.link_by):
            raise InputError(f"{self.config.model} takes no --links or --link-by.")

    @property
    def recipe(self) -> Recipe:
        return recipe_named(self.config.model)

    @property
    def workers(self) -> int:
        return self.compute.workers_per_run

    def read(self, in_table_order: bool = False) -> Examples:
        """Rows are sorted by what they hold, so that nothing learned depends on their order."""
        columns = self.recipe.roles.to_train(self.reading, self.link_by)
        rows = read_rows(self.table, columns, self.reading.encoding)
        if not in_table_order:
            rows.sort(key=attrgetter("text", "photos", "labels", "tags", "group", "split", "id"))
        return self.recipe.examples(self, rows)
