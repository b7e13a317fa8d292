"""Which files of a folder sffda wrote. It replaces or deletes only those, and only while they are unchanged."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterable
from pathlib import Path

import xxhash

from sffda.errors import UserError
from sffda.files import replacing, write_atomically, write_text

log = logging.getLogger(__name__)

MANIFEST = ".sffda-manifest.json"


class Manifest:
    """For each file of `folder`, by name: the command that wrote it, and a hash of its content."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            saved = json.loads((folder / MANIFEST).read_bytes())
            self.entries = {name: (command, digest) for name, (command, digest) in saved.items()}
        except OSError, ValueError, TypeError, AttributeError:  # Then every file counts as the user's.
            self.entries = {}

    def names(self, command: str) -> set[str]:
        return {name for name, (writer, _) in self.entries.items() if writer == command}

    def owns(self, path: Path, command: str) -> bool:
        """Whether `path` is just as that command wrote it."""
        return path.name in self.names(command) and path.is_file() and self.entries[path.name][1] == digest(path)

    def record(self, path: Path, command: str) -> None:
        self.entries[path.name] = command, digest(path)

    def save(self, folder: Path | None = None) -> None:
        write_atomically((folder or self.folder) / MANIFEST, json.dumps(self.entries, indent=1, sort_keys=True))


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def check_file_output(path: Path) -> None:
    """Before the work: that a result can be written as `path`."""
    if path.exists() and not path.is_file():
        raise UserError(f"The output {path} is {'a folder' if path.is_dir() else 'no plain file'}. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_result(path: Path, text: str | Iterable[str], command: str) -> None:
    """Write one file. An earlier one that is not just as `command` left it is kept, under another name."""
    check_file_output(path)
    with replacing(path) as partial:
        write_text(partial, text, path.name)
        manifest = Manifest(path.parent)
        differs = path.exists() and path.stat().st_size and digest(path) != digest(partial)
        if differs and not manifest.owns(path, command):
            set_aside(path, unused_name(path.with_name(f"{path.stem}-earlier"), path.suffix))
    manifest.record(path, command)
    manifest.save()


def unused_name(stem: Path, suffix: str = "") -> Path:
    numbered = (stem.with_name(f"{stem.name}-{number}{suffix}") for number in itertools.count(1))
    return next(path for path in numbered if not (path.exists() or path.is_symlink()))


def set_aside(path: Path, destination: Path) -> None:
    destination.parent.mkdir(exist_ok=True)
    path.rename(destination)
    log.warning("Kept the earlier %s as %s.", path.name, destination)
