"""CSV and TSV: finding the header and the delimiter, and reading the rows below."""

import csv
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import ModuleType

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs.columns import Columns, Record

HEADER_WITHIN_LINES = 30
MAX_HEADER_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 16_000_000
DELIMITERS = ",;\t|"
_WHOLLY_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


def _own_parser() -> ModuleType:
    """A second instance of the csv module's parser. Its limit on a cell is a setting of the whole
    module, which is not ours to raise for a program that calls vistaray."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_LINE_CHARACTERS)
    return parser


_parser = _own_parser()


@dataclass(frozen=True)
class Header:
    line: int  # from 1
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        """How many cells a row needs. Spreadsheets may add nameless columns on the right."""
        named = [place for place, cell in enumerate(self.cells) if cell.strip()]
        return max(named, default=0) + 1


def _header(lines: Iterable[str], name: str, columns: Columns, usual: str) -> Header | None:
    """The first line that, split by some delimiter, names the columns that are needed. Failing
    that it is the first line, so that the error can list its columns."""
    first = None
    for number, line in enumerate(islice(lines, HEADER_WITHIN_LINES), 1):
        if not line.strip():
            continue
        guesses = []
        for delimiter in dict.fromkeys(usual + DELIMITERS):
            start = [line[:MAX_HEADER_CHARACTERS]]
            cells = next(_parser.reader(start, delimiter=delimiter, skipinitialspace=True))
            guesses.append(Header(number, delimiter, cells))
        guesses.sort(key=lambda guess: -len(guess.cells))
        for guess in guesses:
            if not columns.missing(columns.find(guess.cells, name)):
                return guess
        first = first or guesses[0]
    return first


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _fits(cells: list[str], width: int, header: Header) -> bool:
    return len(cells) >= width and _is_blank(cells[len(header.cells) :])


def _quotes_are_text(lines: Iterable[str], header: Header) -> bool:
    """Spreadsheets quote a TSV's cells as they do a CSV's, but most programs write them bare.
    A file is bare if every line is a whole row, yet some cell opens a quote that does not enclose
    it."""
    width = header.width
    if width == 1:  # any line is a whole row, so only a quote that cannot be parsed tells
        try:
            for _ in _parser.reader(lines, delimiter="\t", strict=True, skipinitialspace=True):
                pass
        except _parser.Error:
            return True
        return False
    stray = False
    for line in filter(str.strip, lines):
        cells = [cell.lstrip(" ") for cell in line.rstrip("\r\n").split("\t")]
        if not _fits(cells, width, header):
            return False
        opened = [cell for cell in cells if cell.startswith('"')]
        stray = stray or not all(map(_WHOLLY_QUOTED.fullmatch, opened))
    return stray


def _rows(
    lines: Iterable[str], header: Header, bare: bool, name: str
) -> Iterator[tuple[str, list[str]]]:
    reader = _parser.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
    )
    start = header.line + 1
    try:
        for cells in reader:
            yield f"{name}, line {start}", cells
            start = header.line + reader.line_num + 1
    except _parser.Error as error:
        raise InputError(
            f"{name}, line {start} has a stray quote ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from None


def delimited_records(
    lines: Callable[[], Iterator[str]], name: str, columns: Columns, usual: str
) -> Iterator[Record]:
    """`lines` starts the file again. `usual` is the delimiter that the file's name suggests."""
    header = _header(lines(), name, columns, usual)
    if header is None:
        return
    found = columns.require(header.cells, name)
    places = {role: header.cells.index(cell) for role, cell in found.items()}
    width = header.width

    bare = header.delimiter == "\t" and _quotes_are_text(islice(lines(), header.line, None), header)
    for where, cells in _rows(islice(lines(), header.line, None), header, bare, name):
        if _is_blank(cells):
            if len(cells) >= min(width, 2):  # else it is an empty line, not a row of empty cells
                yield where, {}
        elif not _fits(cells, width, header):
            raise InputError(
                f"{where} has {len(cells)} cells, but the header has {width}. "
                f"Put quotes around any cell that holds {header.delimiter!r} or a line break."
            )
        elif cells == header.cells and width > 1:
            # Two files were joined here. The row keeps its place, but has no label or photo.
            yield where, {role: cells[places[role]] for role in ("id", "text") if role in places}
        else:
            yield where, {role: cells[place] for role, place in places.items()}
