"""Zip and tar archives, WebDataset's shards among them. Nothing is unpacked under the names that they hold.

A plain tar is read in place. Any other archive has no cheap random access, and is copied into the cache of `datasets`.
"""

import io
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow
import pyarrow.compute
from datasets.exceptions import DatasetGenerationError

from sffda import distributed
from sffda.data.folders import is_image, is_litter
from sffda.data.layout import read_layout
from sffda.data.storage import HUB, MAX_BYTES, StoredImage, in_tar, open_file
from sffda.data.target import FEATURES, Target, as_clues, as_dataset
from sffda.data.workers import in_workers, worker_count
from sffda.errors import UserError, first_line

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION = 100  # Images hardly shrink in an archive. One that grows so much would fill the disk.
BYTES_THAT_REPAY_WORKERS = 1_000_000_000

_ROW = datasets.Features(FEATURES, name=datasets.Value("string"), label=datasets.Value("string"))


class _Archive(NamedTuple):
    """`prefix` goes before the names of its images. `size` and `modified` are for the key of `datasets`' cache."""

    file: str
    prefix: str
    size: int
    modified: int


class _Member(NamedTuple):
    """`place` is where it can be read later, if it can."""

    name: str
    size: int
    read: Callable[[], bytes]
    place: StoredImage | None


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def from_archives(files: Sequence[str | Path], root: str | Path, together: bool = False) -> Target:
    """The images of one archive are named by their path in it, and those of several also by their archive's.

    Processes that make this call `together` each list a share of the archives.
    """
    archives = [_archive(str(file), root, len(files) > 1) for file in files]
    in_place = all(map(_is_plain_tar, archives))
    table = _listed(archives, together) if in_place else _copied(archives)
    members = table.data.table
    if not len(members):
        raise UserError(f"The archive {files[0]} is empty. Check the file.")

    is_picture = members["name"].is_valid()
    order = pyarrow.compute.sort_indices(members["file_name"])
    rows = order.filter(is_picture.take(order))
    images = table.select_columns(list(FEATURES))
    images = as_dataset(images.data.table.take(rows)) if in_place else images.select(rows.to_pylist())
    rest = members.select(["file_name", "label"]).filter(pyarrow.compute.invert(is_picture)).to_pydict()
    others = tuple(name for name, label in zip(*rest.values(), strict=True) if not label)
    labels = {_sample(name): label for name, label in zip(*rest.values(), strict=True) if label}
    layout = read_layout(members["name"].take(rows).to_pylist())
    target = Target(images, list(layout.folders), layout.class_names, doubt=layout.doubt, left_out=others)
    if not labels:
        return target
    clues = {label: as_clues(label) for label in (None, *set(labels.values()))}
    by_image = [clues[labels.get(_sample(name))] for name in target.file_names]
    return replace(target, clues=by_image, class_names=sorted(set(labels.values())), doubt="")


def _archive(file: str, root: str | Path, is_one_of_several: bool) -> _Archive:
    prefix = f"{Path(file).relative_to(root).as_posix()}/" if is_one_of_several else ""
    if file.startswith(HUB):
        return _Archive(file, prefix, BYTES_THAT_REPAY_WORKERS, 0)
    status = Path(file).stat()
    return _Archive(file, prefix, status.st_size, status.st_mtime_ns)


def _is_plain_tar(archive: _Archive) -> bool:
    """A compressed one may be named .tar too, but seldom fills whole blocks as a plain one does."""
    is_whole = archive.file.startswith(HUB) or archive.size % tarfile.BLOCKSIZE == 0
    return archive.file.lower().endswith(".tar") and is_whole


def _sample(name: str) -> str:
    """In a WebDataset, `0001.cls` holds the label of `0001.jpg`."""
    return posixpath.splitext(name)[0]


def _listed(archives: Sequence[_Archive], together: bool) -> datasets.Dataset:
    ours = distributed.share(archives) if together else archives
    workers = worker_count(len(ours), needed=sum(archive.size for archive in ours) >= BYTES_THAT_REPAY_WORKERS)
    tables: list[pyarrow.Table] | UserError
    try:
        tables = list(in_workers(_listing, ours, workers))
    except UserError as error:  # The other processes are waiting, and must end with it too.
        tables = error
    shares = distributed.gathered(tables) if together else [tables]
    for failure in (share for share in shares if isinstance(share, UserError)):
        raise failure
    return as_dataset(pyarrow.concat_tables(table for share in shares for table in share))  # type: ignore[union-attr]


def _listing(archive: _Archive) -> pyarrow.Table:
    return pyarrow.Table.from_pylist(list(_rows([archive], in_place=True)), _ROW.arrow_schema)


def _copied(archives: Sequence[_Archive]) -> datasets.Dataset:
    keywords = {"archives": tuple(archives), "in_place": False}
    try:
        is_empty = next(_rows(archives, in_place=False), None) is None  # `datasets` would find no split.
        if is_empty:
            return as_dataset(_ROW.arrow_schema.empty_table())
        return datasets.Dataset.from_generator(_rows, _ROW, gen_kwargs=keywords, writer_batch_size=32)
    except DatasetGenerationError as error:
        raise error.__cause__ or error from None


def _rows(archives: Sequence[_Archive], in_place: bool) -> Iterator[dict[str, Any]]:
    """A row for each member. An image has its `name` in the archive, and a `.cls` file its `label`."""
    for file, prefix, archive_size, _ in archives:
        room = MAX_BYTES + MAX_EXPANSION * archive_size
        try:
            for name, size, read, place in _members(file):
                parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
                if any(map(is_litter, parts)):
                    continue
                name = "/".join(parts).encode().decode()  # It fails for a name that is not UTF-8.
                if size > MAX_BYTES or (room := room - size) < 0:
                    raise UserError(f"{file} unpacks to far more than images would, at {name!r}. Unpack it yourself.")
                row: dict[str, Any] = dict.fromkeys(_ROW) | {"file_name": prefix + name}
                if name.endswith(".cls"):
                    row["label"] = read().decode().strip()
                elif is_image(name, read):
                    row |= {"name": name, "image": place if in_place and place else {"bytes": read(), "path": None}}
                yield row
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
            raise UserError(f"Cannot read the archive {file}: {first_line(error)}. Check the file.") from None


def _members(file: str) -> Iterator[_Member]:
    """The plain files."""
    if file.lower().endswith(".zip"):
        with zipfile.ZipFile(file) as zipped:
            entries = (entry for entry in zipped.infolist() if not entry.is_dir())
            yield from (_Member(each.filename, each.file_size, partial(zipped.read, each), None) for each in entries)
        return
    with open_file(file) as opened, tarfile.open(fileobj=opened) as tarred:
        is_compressed = tarred.fileobj is not opened
        for member in filter(tarfile.TarInfo.isfile, tarred):
            place = None if is_compressed or member.issparse() else in_tar(file, member.offset_data, member.size)
            yield _Member(member.name, member.size, partial(_read_member, tarred, member), place)


def _read_member(tarred: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return (tarred.extractfile(member) or io.BytesIO()).read()
