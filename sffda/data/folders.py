"""Finding the files of a folder."""

import io
import mimetypes
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from sffda.data.images import EXTENSIONS, looks_like_image

_LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "Thumbs.db", "desktop.ini"}
# Pillow would open most raw photos as TIFF, and show their thumbnail.
_RAW = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def is_image(name: str, where: Path | Callable[[], bytes]) -> bool:
    """By its suffix or, where that tells nothing, by its header. It is below the folder `where`, or that reads it."""
    suffix = name[name.rfind(".") :].lower()
    if suffix in EXTENSIONS or suffix in _RAW or suffix in mimetypes.types_map:
        return suffix in EXTENSIONS
    if isinstance(where, Path):
        return (where / name).is_file() and looks_like_image(where / name)
    return looks_like_image(io.BytesIO(where()))


def list_files(root: Path) -> list[str]:
    """Their paths below `root`, at any depth, in order."""
    return sorted(_walk(root, "", {root.resolve()}))


def _walk(folder: Path, prefix: str, visited: set[Path]) -> Iterator[str]:
    folders = []
    for entry in os.scandir(folder):
        if is_litter(entry.name):
            continue
        if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():  # Only the first forgives a loop of links.
            folders.append(entry)
        else:
            yield prefix + entry.name
    # Real folders go first, so that one is never listed under the name of a link to it.
    for entry in sorted(folders, key=lambda entry: (entry.is_symlink(), entry.name)):
        real = Path(entry).resolve()
        if real not in visited and real not in folder.resolve().parents:
            visited.add(real)
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", visited)
