"""Tensors by key, in files that only grow.

A shard is a data file of values and an index file of where they are. Writers append without a lock. Each value has a
checksum that also covers its key, so whatever a crash, a race or a bad disk does can only make a value go missing.
"""

import logging
import os
import secrets
import struct
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

log = logging.getLogger(__name__)

DATA_SUFFIX = ".sffda-shard"
INDEX_SUFFIX = ".sffda-index"
MAX_RECENT = 65_536  # Beyond this many new keys, the index is read again, as an array.

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
_HEADER = struct.Struct("<4i")  # before each value: its type, and its sizes filled up with zeros
_RECORD = 4  # numbers in an index for each value: the hash of its key, and then as in `_Place`


class _Place(NamedTuple):
    offset: int
    size: int
    checksum: int
    shard: int


class CacheNamespace(Container[str]):
    """The tensors that one function gave. Any of them may vanish at any time.

    It knows those that were there when it was made, and those that it has been given since.
    """

    def __init__(self, folder: Path, shard_bytes: float) -> None:
        self.folder = folder
        self.shard_bytes = shard_bytes
        self.is_writable = True
        self._read_indexes()

    def __contains__(self, key: object) -> bool:
        return self._find(str(key)) is not None

    def get(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Those of the values that are there, and whole."""
        by_shard = defaultdict(list)
        for key in keys:
            if place := self._find(key):
                by_shard[place.shard].append((key, place))
        found = {}
        for shard, places in by_shard.items():
            path = self.shards[shard].with_suffix(DATA_SUFFIX)
            with suppress(OSError), path.open("rb", buffering=0) as file:
                end = file.seek(0, os.SEEK_END)
                for key, place in places:
                    if place.offset + place.size > end:
                        continue
                    stored = bytearray(place.size)
                    file.seek(place.offset)
                    file.readinto(stored)
                    if _checksum(key, stored) == place.checksum:
                        found[key] = _as_tensor(stored)
                os.utime(path)  # The shards that were used longest ago are dropped first.
        return found

    def put(self, keys: Sequence[str], values: Tensor) -> None:
        """Keep a batch whole or not at all, so that a continued run forms the same batches and rounds alike."""
        if not (keys and self.is_writable):
            return
        try:
            self._append(keys, _as_bytes(values))
        except OSError as error:
            self.is_writable = False
            log.warning("Going on without the cache, since %s cannot be written: %s.", self.folder, error.strerror)
        if len(self.recent) > MAX_RECENT:
            self._read_indexes()

    def _append(self, keys: Sequence[str], rows: np.ndarray) -> None:
        shard = self._open_shard()
        with self.shards[shard].with_suffix(DATA_SUFFIX).open("ab") as file:
            file.write(rows.data)
            file.flush()
            end = file.tell()
        size = rows.shape[1]
        records = np.empty((len(keys), _RECORD), "<u8")
        records[:, 0] = hashes = list(map(_hash, keys))
        records[:, 1] = np.arange(end - rows.size, end, size)
        records[:, 2] = size
        records[:, 3] = list(map(_checksum, keys, rows, strict=True))
        with self.shards[shard].open("ab") as file:
            file.write(records.data)
        self.recent.update(zip(hashes, np.insert(records, _RECORD, shard, axis=1)[:, 1:].tolist(), strict=True))

    def _open_shard(self) -> int:
        """The newest, unless it is full or its index was cut short."""
        with suppress(IndexError, FileNotFoundError):
            index = self.shards[-1]
            is_whole = index.stat().st_size % (8 * _RECORD) == 0
            if is_whole and index.with_suffix(DATA_SUFFIX).stat().st_size < self.shard_bytes:
                return len(self.shards) - 1
        self.folder.mkdir(parents=True, exist_ok=True)
        self.shards.append(self.folder / f"{time.time_ns():016x}{secrets.token_hex(8)}{INDEX_SUFFIX}")
        return len(self.shards) - 1

    def _read_indexes(self) -> None:
        self.shards = sorted(self.folder.glob(f"*{INDEX_SUFFIX}"))  # oldest first
        self.recent: dict[int, list[int]] = {}
        tables = [np.empty((0, _RECORD + 1), "<u8")]
        for shard, path in enumerate(self.shards):
            with suppress(FileNotFoundError):  # Another run may be trimming.
                tables.append(np.insert(_records(path), _RECORD, shard, axis=1))
        table = np.concatenate(tables)
        order = table[:, 0].argsort(kind="stable")
        self.hashes = table[order, 0]
        self.places = table[order, 1:]

    def _find(self, key: str) -> _Place | None:
        """The newest place. An older one may be damaged."""
        wanted = _hash(key)
        if wanted in self.recent:
            return _Place(*self.recent[wanted])
        if not len(self.hashes):
            return None
        last = self.hashes.searchsorted(np.uint64(wanted), "right") - 1
        return _Place(*self.places[last].tolist()) if self.hashes.item(last) == wanted else None


def cut_shard(data: Path, size: float) -> None:
    """Keep its first values, as many as fit into `size` bytes with their index. If none does, delete it."""
    index = data.with_suffix(INDEX_SUFFIX)
    with suppress(FileNotFoundError):
        records = _records(index)
        ends = np.maximum.accumulate(records[:, 1] + records[:, 2])
        if kept := int((ends + 8 * _RECORD * np.arange(1, len(ends) + 1) <= size).sum()):
            os.truncate(index, 8 * _RECORD * kept)
            os.truncate(data, int(ends[kept - 1]))
            return
    index.unlink(missing_ok=True)
    data.unlink(missing_ok=True)


def _records(index: Path) -> np.ndarray:
    numbers = np.fromfile(index, "<u8")
    return numbers[: len(numbers) // _RECORD * _RECORD].reshape(-1, _RECORD)


def _hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode())


def _checksum(key: str, stored: bytearray | np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(stored, seed=xxhash.xxh64_intdigest(key.encode()))  # type: ignore[arg-type]


def _as_bytes(values: Tensor) -> np.ndarray:
    """A row of bytes for each of the values, which have up to three dimensions."""
    header = _HEADER.pack(_DTYPES.index(values.dtype), *(*values.shape[1:], 0, 0)[:3])
    headers = np.broadcast_to(np.frombuffer(header, np.uint8), (len(values), _HEADER.size))
    return np.ascontiguousarray(np.hstack([headers, values.contiguous().flatten(1).view(torch.uint8).numpy()]))


def _as_tensor(stored: bytearray) -> Tensor:
    dtype, *sizes = _HEADER.unpack_from(stored)
    values = torch.frombuffer(stored, dtype=_DTYPES[dtype], offset=_HEADER.size)
    return values.view(*filter(None, sizes)) if sizes[1] else values
