"""All reading and writing, on disk or on S3."""

from typing import TYPE_CHECKING

from vistaray.pipelines.runtime.redaction import redacted
from vistaray.pipelines.storage.files import (
    Entry,
    absolute,
    announcing_outages,
    check_writable,
    copy_folder,
    create,
    digest,
    download,
    download_folder,
    is_file,
    is_s3,
    listing,
    local,
    output_path,
    publishing,
    put_if_unchanged,
    read_bytes,
    read_json,
    remove,
    replace_if,
    stat,
    write_bytes,
    write_json,
)
from vistaray.pipelines.storage.outages import OutageError, impatient, in_threads
from vistaray.pipelines.storage.s3 import CONNECTIONS

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

__all__ = [
    "CONNECTIONS",
    "Entry",
    "OutageError",
    "absolute",
    "announcing_outages",
    "arrow_filesystem",
    "check_writable",
    "copy_folder",
    "create",
    "digest",
    "download",
    "download_folder",
    "impatient",
    "in_threads",
    "is_file",
    "is_s3",
    "listing",
    "local",
    "output_path",
    "publishing",
    "put_if_unchanged",
    "read_bytes",
    "read_json",
    "redacted",
    "remove",
    "replace_if",
    "stat",
    "write_bytes",
    "write_json",
]


def arrow_filesystem(path: str) -> tuple["FileSystem", str]:
    """For Ray's `storage_filesystem` and `storage_path`."""
    from vistaray.pipelines.storage.arrow import filesystem  # pyarrow is slow to import

    return filesystem(path)
