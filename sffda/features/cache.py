"""The cache of activations, embeddings and captions, shared by all runs of one user."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sffda.errors import UserError
from sffda.features.shards import DATA_SUFFIX, INDEX_SUFFIX, CacheNamespace, cut_shard

DEFAULT_LIMIT_GB = 10.0
SHARD_BYTES = 64_000_000
MIN_SHARDS = 16  # Only a whole shard has an age, so a small cache has small ones.
KINDS = ("activations", "embeddings", "captions")  # in the order in which they are dropped

# The folder may hold other people's files. A shard is known by its name. Release 0.3.0 wrote a file for each value,
# which is known by its name and then by how it begins.
_HASH = "[0-9a-f]{32}"
_OUR_FOLDER = re.compile(rf"{_HASH}(\.pending(/{_HASH}\.(partial|whole))?)?")
_OUR_FILE = re.compile(f"{_HASH}({re.escape(DATA_SUFFIX)})?")
_OUR_HEADER = re.compile(rb'.{8}\{"(value|checksum)":\{"dtype"', re.DOTALL)


def single_file_value(namespace: CacheNamespace, key: str) -> Tensor | None:
    """The value as release 0.3.0 kept it, if it did."""
    try:
        return load_file(namespace.folder / key).get("value")
    except FileNotFoundError, SafetensorError:
        return None


class _Entry(NamedTuple):
    last_used: float
    size: int
    path: str

    def is_ours(self) -> bool:
        if self.path.endswith(DATA_SUFFIX) or ".pending" in self.path:
            return True
        try:
            with Path(self.path).open("rb") as file:
                return bool(_OUR_HEADER.match(file.read(32)))
        except OSError:
            return False

    def cut(self, size: float = 0) -> None:
        """Leave at most `size` bytes of it."""
        if self.path.endswith(DATA_SUFFIX):
            cut_shard(Path(self.path), size)
        else:
            Path(self.path).unlink(missing_ok=True)


class FeatureCache:
    """The folder `SFFDA_CACHE`, cut back to `SFFDA_CACHE_GB` after each run."""

    def __init__(self) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sffda"
        self.root = Path(os.environ.get("SFFDA_CACHE") or default).expanduser()
        try:
            self.limit = float(os.environ.get("SFFDA_CACHE_GB") or DEFAULT_LIMIT_GB) * 1e9
        except ValueError:
            raise UserError("SFFDA_CACHE_GB is not a number. Set it to a size in gigabytes, such as 10.") from None
        try:
            for kind in KINDS:
                (self.root / kind).mkdir(mode=0o700, parents=True, exist_ok=True)  # Activations reveal their images.
        except OSError as error:
            raise UserError(f"Cannot write to {self.root}: {error.strerror}. Point SFFDA_CACHE elsewhere.") from None

    def namespace(self, kind: str, fingerprint: str) -> CacheNamespace:
        return CacheNamespace(self.root / kind / fingerprint, min(SHARD_BYTES, self.limit / MIN_SHARDS))

    def size(self) -> int:
        return sum(entry.size for entry in self._entries() if entry.is_ours())

    def trim(self) -> None:
        """Meet the limit. Activations go first: they are a hundred times larger, and took no longer to compute."""
        entries = list(self._entries())
        if sum(entry.size for entry in entries) <= self.limit:
            return
        entries = list(filter(_Entry.is_ours, entries))
        excess = sum(entry.size for entry in entries) - self.limit
        for entry in entries:
            if excess <= 0:
                break
            entry.cut(entry.size - excess)
            excess -= entry.size

    @contextmanager
    def trimmed(self) -> Iterator[None]:
        """Trim after some work, unless it was interrupted and will want what it left."""
        try:
            yield
        except Exception:
            self.trim()
            raise
        self.trim()

    def clear(self) -> None:
        for entry in filter(_Entry.is_ours, self._entries()):
            entry.cut()
        for kind in KINDS:
            for folder in [*reversed(list(self._folders(kind))), self.root / kind]:
                with suppress(OSError):  # Whatever is not empty stays.
                    folder.rmdir()

    def _folders(self, kind: str, below: str = "") -> Iterator[Path]:
        with suppress(FileNotFoundError):  # Another run may be at work too.
            for folder in list(os.scandir(self.root / kind / below)):
                if _OUR_FOLDER.fullmatch(name := below + folder.name) and folder.is_dir(follow_symlinks=False):
                    yield Path(folder.path)
                    yield from self._folders(kind, f"{name}/") if name.endswith(".pending") else ()

    def _entries(self) -> Iterator[_Entry]:
        """The files that have names like ours, in the order in which they are dropped."""
        for kind in KINDS:
            yield from sorted(entry for folder in self._folders(kind) for entry in _entries_in(folder))


def _entries_in(folder: Path) -> Iterator[_Entry]:
    with suppress(FileNotFoundError):
        for file in list(os.scandir(folder)):
            with suppress(FileNotFoundError):
                if _OUR_FILE.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    index = Path(file.path).with_suffix(INDEX_SUFFIX)
                    size = file.stat().st_size + (index.stat().st_size if index.exists() else 0)
                    yield _Entry(file.stat().st_mtime, size, file.path)
