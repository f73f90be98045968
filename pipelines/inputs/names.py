"""Where one tag or label ends and the next begins.

A cell's commas, semicolons and bars always divide it, and an item of a real list is never divided.
Whether spaces divide cannot be told from one cell: "sky sea" is two tags and "wine glass" one.
Training decides it from the whole column. A trained model decides it from the names that it knows.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from vistaray.pipelines.inputs import cells

# In a column that spaces divide, up to this share of the cells may hold a stray comma or the like.
ODD_CELLS = 0.05
REMEMBERED_WORDS = 1 << 16  # a column repeats its words, and tidying each anew is most of the work
_DELIMITER = re.compile(r"[|;,\n]")
_HASHTAG_START = re.compile(r"(?:^|\s)#")


class Written(NamedTuple):
    """A cell of tags or labels."""

    items: tuple[str, ...]  # between its delimiters, or in its list
    text: str  # the whole cell; empty if it was a list

    @property
    def is_one_phrase(self) -> bool:
        """Whether it is text with spaces, and no other delimiter."""
        return bool(self.text) and len(self.items) == 1 and " " in self.text


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in names if name))


def written_labels(cell: Any) -> Written:
    items = _distinct(map(cells.label, cells.items(cell, _DELIMITER.split)))
    is_text = isinstance(cell, str) and not cells.is_bracketed(cell)
    return Written(items, " ".join(cell.split()) if is_text else "")


def written_tags(cell: Any) -> Written:
    if isinstance(cell, str) and cells.is_null(cell):
        return Written((), "")
    items, text = written_labels(cell)
    return Written(_distinct(item.lower() for item in items), text.lower())


def hashtags(item: str, in_list: bool = False) -> tuple[str, ...]:
    """#sky is the tag sky, and #dog#park is two tags. c# is left alone."""
    if "#" not in item or not _HASHTAG_START.search(item):
        return (item,)
    pieces = [item.lstrip("#")] if in_list else item.split("#")
    return _distinct(piece.strip() for piece in pieces)


def tags_in(cell: Written) -> tuple[str, ...]:
    return _distinct(tag for item in cell.items for tag in hashtags(item, in_list=not cell.text))


@lru_cache(REMEMBERED_WORDS)
def _name(word: str) -> str:
    return cells.label(word.strip(",;|"))


def _words(cell: Written) -> list[str]:
    return [_name(word) for word in cell.text.split()]


def words_in(cell: Written, are_tags: bool) -> tuple[str, ...]:
    """A text cell's names, if spaces divide it."""
    if are_tags:
        return _distinct(tag for word in _words(cell) for tag in hashtags(word.lower()))
    return _distinct(_words(cell))


def spaces_divide(column: Sequence[Written], are_tags: bool) -> bool:
    filled = [cell for cell in column if cell.items]
    spaced = [cell for cell in filled if cell.is_one_phrase]
    # Lists and cells with other delimiters show which phrases are single names.
    divided = [cell for cell in filled if len(cell.items) > 1 or not cell.text]
    known_names = {item for cell in divided for item in cell.items}
    unexplained = {cell for cell in spaced if cell.items[0] not in known_names}

    words = {word for cell in unexplained for word in words_in(cell, are_tags)}
    single = {cell.items[0] for cell in filled if cell.text and " " not in cell.text}
    if divided:
        recombined = len(unexplained) > len(words)
    else:
        recombined = len(unexplained) + len(single) > len(words | single)
    if recombined:  # a few words in many combinations
        return True
    if not are_tags or 2 * len(spaced) <= len(filled):
        return False
    # Lists of tags seldom repeat, where names such as "golden retriever" do.
    varied = 2 * len(unexplained) > len(spaced)
    return not divided or (varied and len(divided) <= ODD_CELLS * len(filled))


def _parted(word: str, known: Collection[str]) -> list[str]:
    """A comma inside a word divides it only into known names."""
    parts = _DELIMITER.split(word)
    return parts if all(part in known for part in parts) else [word]


def divided_on_spaces(column: Sequence[Written], are_tags: bool) -> list[tuple[str, ...] | None]:
    """The names in each cell of text with spaces, and None for any other cell."""
    words = [words_in(cell, are_tags) for cell in column]
    alone = {word for found in words for word in found}
    return [
        _distinct(part for word in found for part in _parted(word, alone))
        if " " in cell.text
        else None
        for cell, found in zip(column, words, strict=True)
    ]


def numbers_by_tag(tags: Sequence[str]) -> dict[str, int]:
    """A model of 0.1.0 may know #sky, which a table now gives as sky."""
    numbers = {tag.lstrip("#"): number for number, tag in enumerate(tags)}
    return numbers | {tag: number for number, tag in enumerate(tags)}


def known_tags(cell: Written, known: Collection[str], has_phrases: bool) -> list[str]:
    """Those of a model's tags that a cell holds. `has_phrases` is whether any of them has a space.
    No other cell is looked at, so a row is read the same alone as in any table."""

    def tags(items: Iterable[str]) -> list[str]:
        found: list[str] = []
        for item in items:
            found += [item] if item in known else hashtags(item, in_list=not cell.text)
        return found

    by_items = [tag for tag in tags(cell.items) if tag in known]
    if " " not in cell.text or any(" " in tag for tag in by_items):
        return by_items
    words = tags(part for word in _words(cell) for part in _parted(word.lower(), known))
    by_words = [word for word in words if word in known]
    if cell.is_one_phrase:
        return by_words
    # The cell has commas too, so spaces divide it only if nothing speaks against that.
    if not has_phrases and (not by_items or by_words == words):
        return by_words
    return by_items
