"""Files that list images: lines of `path` or `path label`, a table with a header, or a folder's metadata."""

import re
import unicodedata
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from sffda.config.data import DataOptions
from sffda.data.images import EXTENSIONS
from sffda.errors import UserError, examples
from sffda.files import field_name, read_json_lines, read_table, read_text

type Columns = dict[str, list[Any]]  # by `field_name`, with the images' names under "file_name"

_LINE = re.compile(rf'"?(.*(?:{"|".join(map(re.escape, EXTENSIONS))}))"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_FILE_HEADINGS = ("filename", "filepath", "file", "imagepath", "path", "imagename", "image", "img", "imageid", "id")
_LABEL_HEADINGS = ("label", "class", "category", "classname", "labelname", "target")


def read_list(path: Path, options: DataOptions) -> Columns:
    """The file's columns. Its images are named as they are on the disk, relative to `--root` or to the file."""
    root = options.root or path.parent
    columns = read_columns(path, options) or _read_lines(path)
    finder = _FileFinder(root)
    names = columns["file_name"] = [finder.find(name) for name in columns["file_name"]]
    if names and not any((root / name).exists() for name in names):
        raise UserError(f"{path} lists {names[0]!r}, which is not in {root}. Name the images' folder with --root.")
    others = [name for name in columns if name not in ("file_name", "caption", "id", "index", "split")]
    if "label" not in columns and len(others) == 1 and not (options.label_column or options.caption_column):
        columns["label"] = columns[others[0]]
    return _without_repeats(columns, path)


def read_columns(path: Path, options: DataOptions) -> Columns | None:
    """Of JSON lines, or of a table whose header names a column of files."""
    headings = [field_name(options.file_name_column)] if options.file_name_column else _FILE_HEADINGS
    columns: Columns | None
    if path.suffix.lower() == ".jsonl":
        rows = [row if isinstance(row, dict) else {} for row in read_json_lines(path).values()]
        keys = dict.fromkeys(key for row in rows for key in row)
        columns = {field_name(key): [row.get(key) for row in rows] for key in keys}
    elif _LINE.fullmatch(read_text(path).lstrip().partition("\n")[0].strip()):
        return None
    else:
        columns = read_table(path, lambda header: not set(header).isdisjoint(headings))
    if not columns or not (files := next((name for name in headings if name in columns), None)):
        return None
    columns["file_name"] = [str(name or "") for name in columns.pop(files)]
    if label := next((name for name in _LABEL_HEADINGS if name in columns), None):
        columns["label"] = columns[label]
    return columns


def _read_lines(path: Path) -> Columns:
    columns: Columns = {"file_name": [], "label": []}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.strip(" \t,;")
        if match := _LINE.fullmatch(line):
            label = match[2] or ""
            if re.fullmatch(r'[^"]*[\t,;].*|"[^"]*".+|.*\d +-?[\d.]+', label) or re.match(r"\d+[\t,;]", line):
                raise UserError(f"{path}, line {number} has over two cells. Add a header with file_name and label.")
            columns["file_name"].append(match[1])
            columns["label"].append(label.strip('"'))
        elif columns["file_name"] and line and not line.startswith("#"):
            raise UserError(f"{path}, line {number}: {line[:60]!r} names no image. Write `path` or `path label`.")
    if not columns["file_name"]:
        raise UserError(
            f"No line of {path} names an image with its suffix. "
            "If it is a table, name its column of files with --file-name-column."
        )
    return columns


def _without_repeats(columns: Columns, path: Path) -> Columns:
    labels = columns.get("label") or [None] * len(columns["file_name"])
    firsts: dict[str, int] = {}
    for row, name in enumerate(columns["file_name"]):
        if name and labels[firsts.setdefault(name, row)] != labels[row]:
            both = examples([labels[firsts[name]], labels[row]])
            raise UserError(f"{path}: {name!r} is listed with two labels, {both}. Keep one.")
    return {heading: [cells[row] for row in firsts.values()] for heading, cells in columns.items()}


class _FileFinder:
    """A listed name may have backslashes, a leading slash, no suffix, or its accents in another form than a Mac's."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.entries = cache(self._entries)

    def find(self, listed: str) -> str:
        path = PurePosixPath(listed.replace("\\", "/"))
        if not listed or (self.root / path).is_file():
            return path.as_posix() if listed else ""
        found = PurePosixPath()
        for part in path.parts[path.is_absolute() :]:
            matches = self.entries(self.root / found).get(unicodedata.normalize("NFC", part), [part])
            if len(matches) > 1 and part not in matches:
                raise UserError(f"{listed!r} could be {examples(matches)}. List it with its suffix.")
            found /= part if part in matches else matches[0]
        return (found if (self.root / found).exists() else path).as_posix()

    @staticmethod
    def _entries(folder: Path) -> dict[str, list[str]]:
        """The folder's names, each under its composed form, and an image's also under that of its stem."""
        entries: dict[str, list[str]] = {}
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            for name in {path.name, path.stem if path.suffix.lower() in EXTENSIONS else path.name}:
                entries.setdefault(unicodedata.normalize("NFC", name), []).append(path.name)
        return entries
