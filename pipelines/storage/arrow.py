"""The store as a pyarrow filesystem, which is what Ray Train and Ray Tune write through.

pyarrow's own S3 filesystem gives up on an outage within seconds, and forgets a longer setting when
it is sent to a worker. This one waits as every other request to S3 does.
"""

import io
from typing import NoReturn

import pyarrow as pa
from pyarrow.fs import (
    FileInfo,
    FileSelector,
    FileSystem,
    FileSystemHandler,
    FileType,
    LocalFileSystem,
    PyFileSystem,
)

from vistaray.pipelines.storage import files


class _Upload(io.BytesIO):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            files.write_bytes(self.path, data)


def _address(path: str) -> str:
    return f"s3://{path.rstrip('/')}"


def _file_info(entry: files.Entry) -> FileInfo:
    path = entry.path.removeprefix("s3://")
    return FileInfo(path, FileType.File, mtime=entry.modified, size=entry.size)


class _S3(FileSystemHandler):
    """Paths are `bucket/key`. A folder exists for as long as it holds a file."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _S3)

    def get_type_name(self) -> str:
        return "s3"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        return [self._info(path) for path in paths]

    def _info(self, path: str) -> FileInfo:
        try:
            return _file_info(files.stat(_address(path)))
        except FileNotFoundError:
            is_folder = bool(files.listing(_address(path)))
            return FileInfo(path, FileType.Directory if is_folder else FileType.NotFound)

    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        base = selector.base_dir.rstrip("/")
        entries = files.listing(_address(base))
        if not entries and not selector.allow_not_found:
            raise FileNotFoundError(f"{_address(base)}: not found")
        found = {}
        for entry in entries:
            *folders, _ = entry.path.removeprefix(f"{_address(base)}/").split("/")
            parent = base
            for name in folders if selector.recursive else folders[:1]:
                parent = f"{parent}/{name}"
                found[parent] = FileInfo(parent, FileType.Directory)
            if selector.recursive or not folders:
                found[entry.path] = _file_info(entry)
        return list(found.values())

    def create_dir(self, path: str, recursive: bool) -> None:
        """S3 has no folders to make."""

    def delete_dir(self, path: str) -> None:
        files.remove(_address(path))

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        files.remove(_address(path))

    def delete_file(self, path: str) -> None:
        files.remove(_address(path))

    def copy_file(self, src: str, dest: str) -> None:
        files.write_bytes(_address(dest), files.read_bytes(_address(src)))

    def move(self, src: str, dest: str) -> None:
        self.copy_file(src, dest)
        self.delete_file(src)

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(files.read_bytes(_address(path)))

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return self.open_input_file(path)

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        return pa.PythonFile(_Upload(_address(path)), mode="w")

    def open_append_stream(self, path: str, metadata: object) -> NoReturn:
        raise NotImplementedError("S3 cannot append to a file")

    def delete_root_dir_contents(self) -> NoReturn:
        raise NotImplementedError("The root of S3 cannot be emptied")


def filesystem(path: str) -> tuple[FileSystem, str]:
    if files.is_s3(path):
        return PyFileSystem(_S3()), path.removeprefix("s3://")
    return LocalFileSystem(), path
