"""What must change in an index for it to follow its library. Nothing is written here."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from vistaray.models.errors import InputError, suggest
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.tables import Row, positions_by_id
from vistaray.pipelines.runtime.console import note
from vistaray.pipelines.search.addresses import unsigned
from vistaray.pipelines.search.index import Index
from vistaray.pipelines.search.library import Library

# Photos whose whole folder is gone are taken for a deleted album if they are at most this share of
# the index, and otherwise for a disk that is not mounted.
ALBUM_SHARE = 0.1
MOST_TO_SUGGEST_FROM = 10_000  # ids; finding the nearest of more takes seconds


@dataclass(slots=True)
class Entry:
    """A photo that the index holds."""

    place: int
    id: str
    photo: str
    stamp: str
    content: int
    named: bool  # the user chose its id, which is neither its address nor a row number


Pair = tuple[Row, Entry]  # a row of the table, and the entry that stands for its photo


@dataclass
class Changes:
    entries: list[Entry]  # with their new ids, addresses and stamps
    to_encode: list[Row] = field(default_factory=list)
    replaces: dict[str, int] = field(default_factory=dict)  # for an id to encode, its old place
    dropped: set[int] = field(default_factory=set)  # places
    unchanged: int = 0  # rows whose embedding is kept
    moved: int = 0  # those of them that have a new address


def entries_of(index: Index, table_rows: int) -> list[Entry]:
    if not index.manifest["segments"]:
        return []
    columns = [index.photos[name].to_pylist() for name in ("id", "photo", "stamp", "content")]
    replaced = set(index.manifest["replaced"])
    # Format 1 does not say which ids are row numbers, but none of those can be larger than this.
    last_row_number = len(index.photos) + table_rows if index.manifest["row_numbers"] else -1
    entries = []
    for place, (name, photo, stamp, content) in enumerate(zip(*columns, strict=True)):
        if place not in replaced:
            is_row_number = name.isdecimal() and int(name) <= last_row_number
            named = not is_row_number and unsigned(name) != unsigned(photo)
            entries.append(Entry(place, unsigned(name), unsigned(photo), stamp, content, named))
    return entries


def give_ids(rows: Sequence[Row]) -> None:
    """A row without an id takes its photo's address for it."""
    for row in rows:
        row.id = unsigned(row.photos[0] if row.numbered else row.id)


def without_repeats(rows: Sequence[Row], library: Library) -> list[Row]:
    """A table without ids may list a photo twice, also under two signatures."""
    first: dict[str, Row] = {}
    distinct = []
    for row in rows:
        earlier = first.setdefault(row.id, row)
        if earlier is row or not (row.numbered and earlier.numbered):
            distinct.append(row)
        elif row.photos != earlier.photos:
            if len(set(library.contents(row.photos + earlier.photos).values())) > 1:
                raise InputError(
                    f"{row.where} and {earlier.where} are two photos whose URLs differ only in "
                    "what looks like a signature, which an index does not keep. Give them ids."
                )
            if not library.has(earlier.photos[0]):  # its signature may have expired
                earlier.photos = row.photos
    positions_by_id(distinct, "An index needs every id to be different.")
    return distinct


def ids_to_remove(asked: Sequence[str], known: Collection[str]) -> set[str]:
    """An id that is a path may also be given from the working folder."""
    ids = set()
    for name in map(str, asked):
        spellings = [unsigned(name), *cells.addresses([name], os.getcwd())]
        found = next((spelling for spelling in spellings if spelling in known), None)
        if found is None:
            hint = suggest(spellings[0], known) if 0 < len(known) <= MOST_TO_SUGGEST_FROM else ""
            raise InputError(f"--remove: the index has no id {spellings[0]!r}. {hint}".strip())
        ids.add(found)
    return ids


def without_removed(rows: Sequence[Row], removed: Sequence[Entry], ids: set[str]) -> list[Row]:
    """--remove wins over the table. A row without an id stands for its photo under any id."""
    addresses = {entry.photo for entry in removed}
    kept = [r for r in rows if r.id not in ids and not (r.numbered and r.id in addresses)]
    if len(kept) < len(rows):
        note(
            f"The table still lists {len(rows) - len(kept):,} removed photo(s). Take them out of "
            "it, or the next run will add them again."
        )
    return kept


class _Matcher:
    """Finds each row's entry: by id, else by address, else by content."""

    def __init__(self, rows: Sequence[Row], entries: Sequence[Entry]) -> None:
        by_id = {entry.id: entry for entry in entries}
        self.pairs: list[Pair] = [(row, by_id[row.id]) for row in rows if row.id in by_id]
        self.rows = [row for row in rows if row.id not in by_id]  # without an entry so far
        self.entries = {entry.place: entry for entry in entries}  # without a row so far
        for _, entry in self.pairs:
            del self.entries[entry.place]

    def _pair_up(self, candidates: Sequence[Sequence[Entry]]) -> None:
        """`candidates` has some entries for each of `self.rows`. Two ids that the user chose always
        stay two photos."""
        unpaired = []
        for row, entries in zip(self.rows, candidates, strict=True):
            free = [e for e in entries if e.place in self.entries and (row.numbered or not e.named)]
            if free:
                self.pairs.append((row, self.entries.pop(free[0].place)))
            else:
                unpaired.append(row)
        self.rows = unpaired

    def by_address(self) -> None:
        held = defaultdict(list)
        for entry in self.entries.values():
            held[entry.photo].append(entry)
        self._pair_up([held.get(unsigned(row.photos[0]), []) for row in self.rows])

    def by_content(self, library: Library) -> None:
        """A photo has moved if its old address is gone. Otherwise the row is a copy."""
        any_unnamed = any(not entry.named for entry in self.entries.values())
        rows = [row for row in self.rows if self.entries and (row.numbered or any_unnamed)]
        contents = library.contents(row.photos[0] for row in rows)
        wanted = set(contents.values())
        alike = [entry for entry in self.entries.values() if entry.content in wanted]
        vacated = library.missing_among(entry.photo for entry in alike)
        held: dict[int | None, list[Entry]] = defaultdict(list)
        for entry in alike:
            if entry.photo in vacated:
                held[entry.content].append(entry)
        self._pair_up([held.get(contents.get(row.photos[0]), []) for row in self.rows])

    def repeats(self) -> set[int]:
        """Places where format 1 holds a paired photo again, under another row number."""
        paired = {entry.photo for row, entry in self.pairs if row.id == unsigned(row.photos[0])}
        return {e.place for e in self.entries.values() if not e.named and e.photo in paired}


def _follow(pairs: Sequence[Pair], library: Library, changes: Changes, sync: bool) -> None:
    """Update the entries whose photos are there, and list the changed ones to be encoded."""

    def is_stamped(row: Row, entry: Entry) -> bool:
        return bool(entry.stamp) and entry.stamp == library.stamps.get(row.photos[0])

    contents = library.contents(row.photos[0] for row, e in pairs if not is_stamped(row, e))
    for row, entry in pairs:
        (address,) = row.photos
        if row.numbered and entry.named:
            row.id = entry.id
        entry.id = row.id
        if not library.has(address):
            continue
        moved = unsigned(address) != entry.photo
        if is_stamped(row, entry) or contents[address] == entry.content:
            entry.photo = unsigned(address)
            entry.stamp = library.stamps[address]
            changes.unchanged += 1
            changes.moved += moved
        elif moved and not sync and not library.missing_among([entry.photo]):
            raise InputError(
                f"{row.where}: the index already has id {row.id!r}, for another photo "
                f"({entry.photo}). Give the new photo an id of its own, or --remove the old one "
                "first."
            )
        else:
            changes.to_encode.append(row)
            changes.replaces[row.id] = entry.place


def _gone(pairs: Sequence[Pair], library: Library, held: int) -> set[int]:
    """The places of the table's photos that were deleted, and are not merely out of reach."""
    not_found = library.failures.missing
    lost = [(row, entry) for row, entry in pairs if row.photos[0] in not_found]
    # A table with wrong paths says nothing of a photo that is still where the index has it.
    elsewhere = {entry.photo for row, entry in lost if unsigned(row.photos[0]) != entry.photo}
    still_there = elsewhere - library.missing_among(elsewhere)
    entries = [entry for _, entry in lost if entry.photo not in still_there]

    with_folder = [entry for entry in entries if library.folder_is_there(entry.photo)]
    folderless = len(entries) - len(with_folder)
    if folderless > ALBUM_SHARE * held:
        example = next(e.photo for e in entries if not library.folder_is_there(e.photo))
        note(
            f"{folderless:,} photo(s) stay in the index although their whole folder is gone, as "
            f"when a disk is not mounted: {example} is one. If they were deleted, take them out "
            "of the table and give --sync."
        )
        entries = with_folder
    return {entry.place for entry in entries}


def plan(entries: list[Entry], rows: Sequence[Row], library: Library, sync: bool) -> Changes:
    changes = Changes(entries)
    matcher = _Matcher(rows, entries)
    matcher.by_address()
    matcher.by_content(library)
    changes.dropped = set(matcher.entries) if sync else matcher.repeats()
    _follow(matcher.pairs, library, changes, sync)
    changes.dropped |= _gone(matcher.pairs, library, len(entries))
    changes.to_encode += [row for row in matcher.rows if library.has(row.photos[0])]
    return changes
