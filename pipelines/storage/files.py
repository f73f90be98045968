"""Files and folders. A path is a string, local or `s3://`, and every write is all or nothing."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vistaray.models.errors import InputError
from vistaray.pipelines.runtime.redaction import redacted

CONNECTIONS = 32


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
        raise InputError(f"{redacted(text)} is neither a local path nor an s3:// address.")
    return os.path.abspath(os.path.expanduser(text))


def digest(*parts: bytes | memoryview | str) -> str:
    """128 bits that name some content."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        hasher.update(b"\0")
    return hasher.hexdigest()[:32]


@cache
def _client(endpoint: str | None) -> Any:
    import boto3
    from botocore.config import Config

    retries = {"mode": "standard", "max_attempts": 7}  # rides out about half a minute
    config = Config(retries=retries, max_pool_connections=CONNECTIONS, connect_timeout=10)
    return boto3.Session().client("s3", config=config)


@contextmanager
def s3(path: str) -> Iterator[tuple[Any, str, str]]:
    """The client, bucket and key for a path. Failures become the errors that files raise."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = path.removeprefix("s3://").partition("/")
    try:
        yield _client(os.environ.get("AWS_ENDPOINT_URL")), bucket, key
    except ClientError as error:
        status = error.response["ResponseMetadata"].get("HTTPStatusCode")
        kinds = {403: PermissionError, 404: FileNotFoundError}
        kind = FileExistsError if status in (409, 412) else kinds.get(status, OSError)
        raise kind(f"{path}: {error.response['Error'].get('Message', status)}") from None
    except (BotoCoreError, Boto3Error) as error:
        raise ConnectionError(f"{path}: {error}") from None


def stat(path: str) -> Entry:
    if not is_s3(path):
        status = os.stat(path)
        # The change time catches a file that was replaced and had its modification time put back.
        version = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
        return Entry(path, status.st_size, status.st_mtime, version)
    with s3(path) as (client, bucket, key):
        head = client.head_object(Bucket=bucket, Key=key or "/")
    return Entry(path, head["ContentLength"], head["LastModified"].timestamp(), head["ETag"])


def is_file(path: str) -> bool:
    if not is_s3(path):
        return os.path.isfile(path)
    with suppress(FileNotFoundError):
        return bool(stat(path))
    return False


def listing(folder: str) -> list[Entry]:
    """Every file below a folder, sorted; none if there is no such folder."""
    entries = []
    if is_s3(folder):
        with s3(folder) as (client, bucket, key):
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=f"{key}/" if key else ""):
                for item in page.get("Contents", []):
                    when, path = item["LastModified"].timestamp(), f"s3://{bucket}/{item['Key']}"
                    entries.append(Entry(path, item["Size"], when, item["ETag"]))
    else:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):  # another job has just renamed it
                    entries.append(stat(f"{parent}/{name}"))
    return sorted(entry for entry in entries if not entry.path.endswith("/"))


def read_bytes(path: str, limit: int | None = None) -> bytes:
    if limit is None and not is_s3(path):
        return Path(path).read_bytes()
    if not is_s3(path):
        with open(path, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, limit or 0))
    with (
        s3(path) as (client, bucket, key),
        closing(client.get_object(Bucket=bucket, Key=key)["Body"]) as body,
    ):
        return body.read(limit)


def read_json(path: str) -> Any:
    """The file's value, or None if there is no file."""
    try:
        return json.loads(read_bytes(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def download(path: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with s3(path) as (client, bucket, key):
        client.download_file(bucket, key, target)


@contextmanager
def local(path: str) -> Iterator[str]:
    """A local file or folder with this content: the path itself, or a passing copy from S3."""
    if not is_s3(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="vistaray-") as scratch:
        copy = f"{scratch}/{os.path.basename(path)}"
        sources = [path] if is_file(path) else [entry.path for entry in listing(path)]
        if not sources:
            raise FileNotFoundError(f"{path}: not found")
        with ThreadPoolExecutor(CONNECTIONS // 4) as pool:
            list(pool.map(lambda source: download(source, copy + source[len(path) :]), sources))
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
            with s3(path) as (client, bucket, key):
                client.upload_file(draft, bucket, key)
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
    """Write a small file, or raise FileExistsError. Of several callers at once, one succeeds."""
    if is_s3(path):
        with s3(path) as (client, bucket, key):
            client.put_object(Bucket=bucket, Key=key, Body=data, IfNoneMatch="*")
    else:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb", buffering=0) as file:
            try:
                file.write(data)
            except OSError as error:
                error.filename = path
                os.unlink(path)
                raise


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
        for target in [*(entry.path for entry in listing(path)), path]:
            with s3(target) as (client, bucket, key):
                client.delete_object(Bucket=bucket, Key=key)
    elif os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def check_writable(folder: str) -> None:
    """Find a missing bucket or permission now, not after hours of work."""
    probe = f"{folder}/.{uuid.uuid4().hex}.partial"
    try:
        if is_s3(folder):  # some servers would create a misspelt bucket on the first write
            with suppress(PermissionError), s3(probe) as (client, bucket, _):
                client.head_bucket(Bucket=bucket)
        write_bytes(probe, b"")
        remove(probe)
    except OSError as error:
        reason = error.strerror or str(error).removeprefix(f"{probe}: ")
        raise InputError(f"Cannot write to {folder}: {reason}.") from None


def output_path(path: str | os.PathLike[str], option: str, spare: object = None) -> str:
    """The absolute path for an output, unless it is the input `spare` or would vanish with a
    job."""
    resolved = absolute(path)
    if isinstance(spare, str | os.PathLike) and os.path.realpath(
        absolute(spare)
    ) == os.path.realpath(resolved):
        raise InputError(
            f"{option} {path} is the input itself, which would be lost. Choose another."
        )
    if "/runtime_resources/working_dir_files/" in resolved:
        raise InputError(
            f"{option} {path} is inside the job's uploaded folder, which vanishes with the job. "
            f"Give {option} an s3:// address or an absolute path."
        )
    return resolved
