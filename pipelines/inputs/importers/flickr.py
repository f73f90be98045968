"""NUS-WIDE and MIRFLICKR-25K."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs.importers.source import Source, lines


def _aligned(path: str, count: int) -> list[str]:
    if len(found := lines(path)) != count:
        raise InputError(f"{path} has {len(found):,} lines, but Imagelist.txt has {count:,}.")
    return found


def _nus_tags(source: Source, count: int) -> list[list[str]]:
    """The paper's 1,000 tags if their files are there, else all that users gave."""
    flags = source.find("AllTags1k.txt")
    names = source.find("TagList1k.txt")
    if not (flags and names):
        return [line.split()[1:] for line in _aligned(source.require("All_Tags.txt"), count)]
    tags = lines(names)
    found = []
    for number, line in enumerate(_aligned(flags, count), 1):
        if len(values := line.split()) != len(tags):
            raise InputError(
                f"{flags}, line {number} has {len(values)} flags for {len(tags)} tags."
            )
        found.append([tag for tag, value in zip(tags, values, strict=True) if value == "1"])
    return found


def nus_wide(source: Source) -> Iterator[dict[str, Any]]:
    """Flickr's ids repeat, so a row's id is its path in the set."""
    listed = lines(source.require("Imagelist.txt"))
    tags = _nus_tags(source, len(listed))
    labels = defaultdict(list)
    for concept, path in source.matching(r"AllLabels/Labels_([^/]+)\.txt").items():
        for number, flag in enumerate(_aligned(path, len(listed))):
            if flag == "1":
                labels[number].append(concept)
    test_list = source.find("TestImagelist.txt")
    tested = set(lines(test_list)) if test_list else set()
    for number, line in enumerate(listed):
        name = "/".join(line.replace("\\", "/").split("/")[-2:])
        photo = (
            source.find(name)
            or source.find(name.rpartition("/")[2])
            or source.photo(name, "Flickr")
        )
        row = {
            "id": name.removesuffix(".jpg"),
            "photo": photo,
            "tags": tags[number],
            "labels": labels[number],
        }
        if tested:
            row["split"] = "test" if line in tested else "train"
        yield row


def mirflickr(source: Source) -> Iterator[dict[str, Any]]:
    """With the 24 broad labels; the stricter `_r1` lists are subsets of them."""
    labels = defaultdict(list)
    for name, path in source.matching(r"(?!readme|.*_r1\.txt)([a-z_]+)\.txt").items():
        if (numbers := lines(path)) and all(map(str.isdigit, numbers)):
            for number in numbers:
                labels[int(number)].append(name)
    photos = source.matching(r"im(\d+)\.jpg")
    tags = source.matching(r"tags/tags(\d+)\.txt")
    if not tags:
        source.require("meta/tags/tags1.txt")
    for number in sorted(photos.keys() | tags.keys(), key=int):
        yield {
            "id": f"im{number}",
            "photo": source.photo(f"im{number}.jpg", "mirflickr"),
            "tags": lines(tags[number]) if number in tags else [],
            "labels": labels[int(number)],
        }
