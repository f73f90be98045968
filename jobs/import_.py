"""vistaray import"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, Unpack

from vistaray.jobs.options import Place, Table, TableOptions, reading_of, verb
from vistaray.jobs.results import Block, Result, counted
from vistaray.models.errors import InputError, suggest
from vistaray.pipelines.storage import is_file, output_path

DataSet = Literal["yelp-vistanet", "mvsa", "nus-wide", "mirflickr", "pascal-voc"]


@dataclass(repr=False)
class Import(Result):
    table: str
    rows: int
    splits: dict[str, int]
    next: str

    def blocks(self) -> list[Block]:
        splits = f" ({counted(self.splits)})" if self.splits else ""
        return [f"Wrote {self.rows:,} rows{splits} to {self.table}. Next:", f"  {self.next}"]


@verb
def import_(
    dataset: DataSet,
    source: Place,
    destination: Place,
    *,
    tags: Table | None = None,
    **options: Unpack[TableOptions],
) -> Import:
    """Turn a public data set, as its authors ship it, into a table. The photos stay where they are.

    Args:
        dataset: Which set it is.
        source: The folder that it was unpacked into.
        destination: A folder for the table, or a .jsonl file. No table there is replaced.
        tags: For pascal-voc, which has none of its own: a table of `id` and `tags`.
    """
    import shlex

    from vistaray.pipelines.inputs.importers import flickr, pascal, reviews
    from vistaray.pipelines.inputs.importers.source import Source
    from vistaray.pipelines.storage.outputs import write_new_table

    readers = {  # the model that it suits, its table's name, and its reader
        "yelp-vistanet": ("vistanet", "reviews", reviews.yelp),
        "mvsa": ("vistanet", "reviews", reviews.mvsa),
        "nus-wide": ("dman", "photos", flickr.nus_wide),
        "mirflickr": ("dman", "photos", flickr.mirflickr),
        "pascal-voc": (
            "dman",
            "photos",
            lambda files: pascal.pascal_voc(files, tags, reading_of(options)),
        ),
    }
    if dataset not in readers:
        raise InputError(f"There is no data set {dataset!r}. {suggest(dataset, readers)}")
    if tags is not None and dataset != "pascal-voc":
        raise InputError("--tags is for pascal-voc.")
    model, name, read = readers[dataset]
    path = output_path(destination, "DESTINATION", spare=tags)
    if not path.endswith(".jsonl"):
        if is_file(path):
            raise InputError(f"DESTINATION {destination} is a file, but not a .jsonl one.")
        path = f"{path}/{name}.jsonl"
    files = Source(source, dataset)
    rows = list(read(files))
    if not rows:
        raise InputError(f"{source} holds no usable rows of {dataset}.")
    files.report()
    write_new_table(path, rows)
    command = ["vistaray", "train", model, path]
    if "owner" in rows[0]:
        command += ["--link-by", "owner"]
    splits = Counter(row["split"] for row in rows if "split" in row)
    return Import(path, len(rows), dict(splits), shlex.join(command))
