"""What a job returns: its JSON keys as attributes, printed alike in a terminal and a notebook."""

import dataclasses
import html
import io
from collections.abc import Mapping, Sequence
from typing import Any

from vistaray.pipelines.runtime.console import Resources

Grid = Sequence[Sequence[Any]]  # a header, then rows
Block = str | Grid

WIDTH = 160  # characters, past which a table wraps its cells


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "" if value is None else str(value)


@dataclasses.dataclass(repr=False)
class Result:
    def blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        text = io.StringIO()
        console = Console(file=text, width=WIDTH, markup=False, emoji=False, soft_wrap=True)
        for block in self.blocks():
            if isinstance(block, str):
                console.print(block, highlight=False)
                continue
            table = Table(*map(_cell, block[0]), box=box.SIMPLE_HEAD, pad_edge=False)
            for row in block[1:]:
                table.add_row(*map(_cell, row))
            console.print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")

    def _repr_html_(self) -> str:
        def line(cells: Sequence[Any], tag: str) -> str:
            inside = "".join(f"<{tag}>{html.escape(_cell(cell))}</{tag}>" for cell in cells)
            return f"<tr>{inside}</tr>"

        def shown(block: Block) -> str:
            if isinstance(block, str):
                return f"<pre>{html.escape(block)}</pre>"
            body = "".join(line(row, "td") for row in block[1:])
            return f"<table>{line(block[0], 'th')}{body}</table>"

        return "".join(map(shown, self.blocks()))


def score_grid(rows: Mapping[str, Mapping[str, float]], headline: Sequence[str]) -> Grid:
    """Of the `headline` scores, those that the table could give."""
    names = [name for name in headline if any(name in scores for scores in rows.values())]
    lines = [[title, *map(scores.get, names)] for title, scores in rows.items() if scores]
    return [["", *names], *lines]


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def ran_on(resources: Resources) -> list[str]:
    """A line on the stages in which an encoder or a model ran, if there were any."""
    stages = [
        f"{stage} on {used['workers']} x {used['device']}"
        + (f" ({used['nodes']} nodes)" if used["nodes"] > 1 else "")
        for stage, used in resources.items()
        if "nodes" in used
    ]
    return [f"Ran {', '.join(stages)}."] if stages else []
