"""The bytes of a stored image: in its cell, in a file, or at a place in an archive or a parquet file."""

import os
import re
import threading
import zipfile
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet
import xxhash

from sffda.errors import UserError, first_line

MAX_BYTES = 1_000_000_000
HUB = "hf://"  # how the address of a file on the Hub starts

type StoredImage = dict[str, Any]  # An undecoded cell of a `datasets.Image` column: "path" and "bytes".

# Each has the image's own name first, and its file last. That of a zip is how `datasets` names such an image.
_IN_ZIP = re.compile(r"zip://(.*?)::(.*)", re.DOTALL)
_IN_TAR = re.compile(r"::tar/(\d+)/(\d+)::(.*)", re.DOTALL)
_IN_PARQUET = re.compile(r".*?::parquet/(\d+)/(\d+)/(.*?)::(.*)", re.DOTALL)

_ONE_READER = threading.Lock()


class UnreadableImage(Exception):
    """The file is missing, empty, cut short, too large or not an image."""


def in_tar(file: str, offset: int, size: int) -> StoredImage:
    return {"bytes": None, "path": f"::tar/{offset}/{size}::{file}"}


def in_parquet(file: str, column: str, group: int, row: int, name: str | None) -> StoredImage:
    """The cell in that `row` of a row `group`."""
    return {"bytes": None, "path": f"{name or ''}::parquet/{group}/{row}/{column}::{file}"}


def own_name(image: StoredImage | None) -> str:
    """The image's path, without that of any file that holds it."""
    return ((image and image["path"]) or "").removeprefix("zip://").partition("::")[0]


def content(image: StoredImage | None, key: str | None = None) -> bytes:
    """`key` is what `content_key` made of it earlier."""
    try:
        stored = _read(image)
    except (OSError, ValueError, LookupError, zipfile.BadZipFile, pyarrow.ArrowException) as error:
        raise UnreadableImage(getattr(error, "strerror", None) or first_line(error)) from None
    if key and key != content_key(stored):
        raise UnreadableImage("it changed during the run")
    return stored


def content_key(stored: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(stored)


def unreadable_key(row: int) -> str:
    return f"unreadable-{row}"


def open_file(file: str) -> AbstractContextManager[IO[bytes]]:
    """A local file, or one on the Hub of which only the parts that are read are fetched."""
    if not file.startswith(HUB):
        return Path(file).open("rb")
    from huggingface_hub import HfFileSystem

    return HfFileSystem().open(file)


def _read(image: StoredImage | None) -> bytes:
    if image is None:
        raise UnreadableImage("an empty cell")
    if image["bytes"] is not None:
        return image["bytes"]
    path = str(image["path"])
    if "::" in path and (stored := _read_inside(path)) is not None:
        return stored
    file = Path(path)
    _check_size(size := file.stat().st_size)
    return file.read_bytes() if size else b""  # Reading a pipe would wait for ever.


def _read_inside(path: str) -> bytes | None:
    if found := _IN_ZIP.fullmatch(path):
        member, file = found.groups()
        archive = _open_zip(file, _version(file))
        _check_size(archive.getinfo(member).file_size)
        return archive.read(member)
    if found := _IN_TAR.fullmatch(path):
        offset, size, file = found.groups()
        _check_size(int(size))
        return _with_file(file, _read_range, int(offset), int(size))
    if found := _IN_PARQUET.fullmatch(path):
        group, row, column, file = found.groups()
        cell = _with_file(file, _read_row_group, int(group), column)[int(row)].as_py()
        return cell if isinstance(cell, bytes) else _read(cell and {"path": None} | cell)
    return None


def _with_file(file: str, read: Any, *arguments: Any) -> Any:
    try:
        with _ONE_READER:
            return read(_kept_open(file, _version(file)), *arguments)
    except Exception as error:
        if file.startswith(HUB):  # A failed connection says nothing about the image, which must not be skipped.
            raise UserError(f"Cannot read {file}: {first_line(error)}. Check the network, and run again.") from None
        raise


def _read_range(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


@lru_cache(maxsize=2)
def _read_row_group(file: IO[bytes], group: int, column: str) -> Any:
    return pyarrow.parquet.ParquetFile(file).read_row_group(group, [column], use_threads=False).column(0)


def _version(file: str) -> tuple[int, int]:
    """What an open file is good for: its present content, and one process, since a forked one shares its position."""
    return os.getpid(), 0 if file.startswith(HUB) else Path(file).stat().st_mtime_ns


@lru_cache(maxsize=8)
def _kept_open(file: str, version: object) -> IO[bytes]:
    return open_file(file).__enter__()


@lru_cache(maxsize=8)
def _open_zip(file: str, version: object) -> zipfile.ZipFile:
    return zipfile.ZipFile(file)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UnreadableImage(f"it is larger than {MAX_BYTES / 1e9:g} GB")
