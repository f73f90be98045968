"""Files and folders. A path is a string, local or `s3://`, and every write is all or nothing."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines.runtime.redaction import redacted
from vistaray.pipelines.storage import s3
from vistaray.pipelines.storage.outages import TemporaryError, in_threads

PROBE_EVERY_SECONDS = 3.0


class Entry(NamedTuple):
    path: str
    size: int
    modified: float
    version: str  # changes whenever the content does


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def absolute(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if is_s3(text):
        return text.rstrip("/")
    if "://" in text:
        raise InputError(
            f"{redacted(text)}: {text.partition('://')[0]}:// is unsupported here. "
            "Give a local path or an s3:// address."
        )
    return os.path.abspath(os.path.expanduser(text))


def digest(*parts: bytes | memoryview | str) -> str:
    """128 bits that name some content."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        hasher.update(b"\0")
    return hasher.hexdigest()[:32]


def stat(path: str) -> Entry:
    if not is_s3(path):
        status = os.stat(path)
        # The change time catches a file that was replaced and had its modification time put back.
        version = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
        return Entry(path, status.st_size, status.st_mtime, version)
    return s3.call(path, _head)


def _head(client: Any, bucket: str, key: str) -> Entry:
    from botocore.exceptions import ClientError

    try:
        found = client.head_object(Bucket=bucket, Key=key or "/")
    except ClientError as error:
        if error.response["ResponseMetadata"].get("HTTPStatusCode") not in (400, 403):
            raise
        # A refused HEAD gives no reason. GET tells a forbidden file from expired credentials.
        found = client.get_object(Bucket=bucket, Key=key or "/")
        found["Body"].close()
    modified = found["LastModified"].timestamp()
    return Entry(f"s3://{bucket}/{key}", found["ContentLength"], modified, found["ETag"])


def is_file(path: str) -> bool:
    if not is_s3(path):
        return os.path.isfile(path)
    with suppress(FileNotFoundError):
        return bool(stat(path))
    return False


def _objects(folder: str, endpoint: s3.Endpoint | None = None) -> Iterator[Entry]:
    """Every object below a folder on S3, with the empty ones that some tools make for folders."""
    next_page: dict[str, str] = {}

    def read_page(client: Any, bucket: str, key: str) -> Any:
        return client.list_objects_v2(Bucket=bucket, Prefix=f"{key}/" if key else "", **next_page)

    root = "/".join(folder.split("/")[:3])
    while True:
        page = s3.call(folder, read_page, endpoint)
        for item in page.get("Contents", []):
            modified = item["LastModified"].timestamp()
            yield Entry(f"{root}/{item['Key']}", item["Size"], modified, item["ETag"])
        if not page.get("IsTruncated"):
            return
        next_page["ContinuationToken"] = page["NextContinuationToken"]


def listing(folder: str, endpoint: s3.Endpoint | None = None) -> list[Entry]:
    """Every file below a folder, sorted; none if there is no such folder."""
    if is_s3(folder):
        return sorted(e for e in _objects(folder, endpoint) if not e.path.endswith("/"))
    entries = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # another job has just renamed it
                entries.append(stat(f"{parent}/{name}"))
    return sorted(entries)


def _get(client: Any, bucket: str, key: str, limit: int | None = None) -> tuple[bytes, str]:
    """An object's content, or its first `limit` bytes, and its version."""
    found = client.get_object(Bucket=bucket, Key=key)
    with closing(found["Body"]) as body:
        # Only reading to the end checks the length, and so notices a download that is cut short.
        whole = limit is None or found.get("ContentLength", 0) <= limit
        data = body.read() if whole else body.read(limit)
    if not whole and len(data) != limit:
        raise TemporaryError(f"s3://{bucket}/{key}: the download was cut short")
    return data, found.get("ETag", "")


def read_bytes(path: str, limit: int | None = None) -> bytes:
    if is_s3(path):
        return s3.call(path, partial(_get, limit=limit))[0]
    if limit is None:
        return Path(path).read_bytes()
    with open(path, "rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, limit))


def read_json(path: str) -> Any:
    """The file's value, or None if there is no file."""
    try:
        return json.loads(read_bytes(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def download(path: str, target: str, endpoint: s3.Endpoint | None = None) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    s3.call(path, lambda client, bucket, key: client.download_file(bucket, key, target), endpoint)


def download_folder(folder: str, target: str, endpoint: s3.Endpoint | None = None) -> None:
    sources = [entry.path for entry in listing(folder, endpoint)]
    if not sources:
        raise FileNotFoundError(f"{folder}: not found")

    def fetch(source: str) -> None:
        name = source.removeprefix(f"{folder}/")
        if ".." in name.split("/"):
            raise InputError(f"{source} has a name that leads out of its folder.")
        download(source, f"{target}/{name}", endpoint)

    in_threads(fetch, sources, s3.CONNECTIONS // 4)


@contextmanager
def local(path: str) -> Iterator[str]:
    """A local file or folder with this content: the path itself, or a passing copy from S3."""
    if not is_s3(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="vistaray-") as scratch:
        copy = f"{scratch}/{os.path.basename(path)}"
        if is_file(path):
            download(path, copy)
        else:
            download_folder(path, copy)
        yield copy


@contextmanager
def publishing(path: str) -> Iterator[str]:
    """A local file to fill. It appears at `path`, whole, only if the block succeeds."""
    folder = tempfile.gettempdir() if is_s3(path) else os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    draft = f"{folder}/.{uuid.uuid4().hex}.partial"
    try:
        yield draft
        if is_s3(path):
            s3.call(path, lambda client, bucket, key: client.upload_file(draft, bucket, key))
        else:
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
            os.replace(draft, path)
    except OSError as error:
        if error.errno and error.filename in (None, draft):
            error.filename = path
        raise
    finally:
        Path(draft).unlink(missing_ok=True)


def write_bytes(path: str, data: bytes | memoryview) -> None:
    with publishing(path) as draft:
        Path(draft).write_bytes(data)


def create(path: str, data: bytes) -> None:
    """Write a small file, or raise FileExistsError. Of several callers at once, each with content
    of its own, one succeeds."""
    if is_s3(path):
        put_if_unchanged(path, None, data)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "xb", buffering=0) as file:
        try:
            file.write(data)
        except OSError as error:
            error.filename = path
            os.unlink(path)
            raise


def put_if_unchanged(path: str, version: str | None, data: bytes) -> str:
    """Write to S3 if the file has this version (None if there must be no file), or else raise
    FileExistsError. Returns the new version."""
    condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}

    def put(client: Any, bucket: str, key: str) -> str:
        return str(client.put_object(Bucket=bucket, Key=key, Body=data, **condition)["ETag"])

    try:
        return s3.call(path, put)
    except FileExistsError:
        # An earlier try may have succeeded, and only its answer been lost.
        with suppress(FileNotFoundError):
            content, version = s3.call(path, _get)
            if content == data:
                return version
        raise


def replace_if(path: str, accepts: Callable[[bytes], bool], data: bytes) -> bool:
    """Replace a small file if it is there and its content is acceptable, with no other caller's
    change in between. Returns whether it did."""
    try:
        while is_s3(path):
            content, version = s3.call(path, _get)
            if not accepts(content):
                return False
            with suppress(FileExistsError):  # it has changed, so look again
                put_if_unchanged(path, version, data)
                return True
        with open(path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            still_there = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
            if not (still_there and accepts(file.read())):
                return False
            file.seek(0)
            file.write(data)
            file.truncate()
            return True
    except FileNotFoundError:
        return False


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value).encode())


def copy_folder(source: str, target: str) -> None:
    """From a local folder."""
    for entry in listing(source):
        with publishing(target + entry.path.removeprefix(source)) as draft:
            shutil.copyfile(entry.path, draft)


def remove(path: str) -> None:
    """Delete a file or a folder, if it is there."""
    if is_s3(path):
        inside = [entry.path for entry in _objects(path)]
        for target in [*reversed(inside), path]:
            s3.call(
                target, lambda client, bucket, key: client.delete_object(Bucket=bucket, Key=key)
            )
    elif os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def check_writable(folder: str) -> None:
    """Find a missing bucket or permission now, not after hours of work."""
    probe = f"{folder}/.{uuid.uuid4().hex}.partial"
    try:
        if is_s3(folder):  # some servers would create a misspelt bucket on the first write
            with suppress(PermissionError):
                s3.call(
                    probe,
                    lambda client, bucket, key: client.list_objects_v2(Bucket=bucket, Prefix=key),
                )
        write_bytes(probe, b"")
        remove(probe)
    except OSError as error:
        reason = error.strerror or str(error).removeprefix(f"{probe}: ")
        raise InputError(f"Cannot write to {folder}: {reason}.") from None


@contextmanager
def announcing_outages(path: str) -> Iterator[None]:
    """Keep asking S3 for a file during a block. What workers print is not shown, so this is how the
    driver comes to say that they are waiting."""
    finished = threading.Event()

    def probe() -> None:
        while not finished.wait(PROBE_EVERY_SECONDS):
            with suppress(OSError, VistarayError):  # it is for the workers to fail the job
                stat(path)

    if is_s3(path):
        threading.Thread(target=probe, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def output_path(path: str | os.PathLike[str], option: str, spare: object = None) -> str:
    """The absolute path for an output, unless it is the input `spare` or would vanish with a
    job."""
    resolved = absolute(path)
    real = os.path.realpath(resolved)
    if isinstance(spare, str | os.PathLike) and os.path.realpath(absolute(spare)) == real:
        raise InputError(
            f"{option} {path} is the input itself, which would be lost. Choose another."
        )
    if "/runtime_resources/working_dir_files/" in resolved:
        raise InputError(
            f"{option} {path} is inside the job's uploaded folder, which vanishes with the job. "
            f"Give {option} an s3:// address or an absolute path."
        )
    return resolved
