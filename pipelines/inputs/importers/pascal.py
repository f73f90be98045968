"""PASCAL VOC 2007, with its users' tags from a separate table."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from vistaray.models.errors import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.importers.source import Source, lines
from vistaray.pipelines.inputs.records import Table
from vistaray.pipelines.inputs.tables import Reading, read_rows, table_name
from vistaray.pipelines.runtime.console import note

# A later list overrides an earlier one.
SPLITS = {"trainval": "train", "train": "train", "val": "valid", "test": "test"}


def _annotation(path: str | None) -> tuple[str | None, list[str]]:
    """The owner, and the objects that are not marked difficult."""
    if path is None:
        return None, []
    try:
        root = ElementTree.fromstring(storage.read_bytes(path))
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not XML: {error}") from None
    owner = root.findtext("owner/flickrid", "").strip()
    objects = [
        item.findtext("name", "").strip()
        for item in root.findall("object")
        if item.findtext("difficult", "0").strip() != "1"
    ]
    return (None if owner in ("", "?") else owner), objects


def pascal_voc(
    source: Source, tags_table: "Table | None", reading: Reading
) -> Iterator[dict[str, Any]]:
    splits: dict[str, str] = {}
    labels: dict[str, set[str]] = defaultdict(set)
    for suffix, split in SPLITS.items():
        for name, path in source.matching(rf"Main/((?:[^/]+_)?){suffix}\.txt").items():
            for photo, *flag in map(str.split, lines(path)):
                splits[photo] = split
                if flag == ["1"]:  # 0 is difficult, -1 absent
                    labels[photo].add(name.removesuffix("_"))
    if not splits:
        source.require("ImageSets/Main/trainval.txt")

    tags: dict[str, list[str]] = defaultdict(list)
    if tags_table is None:
        note("PASCAL VOC has no tags, and training needs them. Give them with --tags TABLE.")
    else:  # a spreadsheet drops the ids' leading zeros
        for row in read_rows(tags_table, reading.roles(["id", "tags"]), reading.encoding):
            tags[row.id.removesuffix(".jpg").lstrip("0")] += row.tags
        if not any(photo.lstrip("0") in tags for photo in splits):
            raise InputError(
                f"No id in {table_name(tags_table)} is one of PASCAL's, such as {min(splits)}."
            )
    for photo in sorted(splits):
        owner, objects = _annotation(source.find(f"{photo}.xml"))
        yield {
            "id": photo,
            "photo": source.photo(f"{photo}.jpg", "JPEGImages"),
            "tags": tags[photo.lstrip("0")],
            "labels": sorted(labels[photo] | set(objects)),
            "owner": owner,
            "split": splits[photo],
        }
