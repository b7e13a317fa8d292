"""DATA in each of its forms: a folder, a list file, one image or a `datasets.Dataset`."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import datasets

from sffda.data.captions import caption_text
from sffda.data.files import read_text
from sffda.data.images import EXTENSIONS
from sffda.data.target import FEATURES, Target
from sffda.errors import UserError

Data: TypeAlias = str | Path | datasets.Dataset

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}
_LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_LIST_LINE = re.compile(rf'"?(.*(?:{"|".join(map(re.escape, EXTENSIONS))}))"?(?:[\s,;]+"?(.*?)"?)?', re.IGNORECASE)


def load_target(data: Data, root: str | Path | None = None, captions: str | Path | None = None) -> Target:
    """Find DATA's images without opening them, and join a caption file to them."""
    if isinstance(data, datasets.Dataset):
        target = from_dataset(data)
    elif not isinstance(data, str | Path):
        raise UserError(f"DATA is a {type(data).__name__}. Give a folder, a list file or one datasets.Dataset.")
    elif (path := Path(data).expanduser().absolute()).is_dir():
        target = _from_folder(path)
    elif not path.exists():
        raise UserError(f"There is no {data}. Give a folder of images or a list file.")
    elif path.suffix.lower() in EXTENSIONS:
        target = _from_files(path.parent, [path.name], [()], [])
    else:
        target = _from_list(path, Path(root).expanduser().absolute() if root else path.parent)
    if not len(target):
        raise UserError(f"Found no images in {data}. Give files of these types: {' '.join(sorted(EXTENSIONS))}.")
    return target.with_captions(Path(captions).expanduser()) if captions else target


def from_dataset(dataset: datasets.Dataset) -> Target:
    """The image column and the `ClassLabel` are found by type; `caption` and `file_name` by name."""
    features, rows = dataset.features, range(len(dataset))
    images = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
    if len(images) != 1 and "image" not in images:
        raise UserError(
            f"The dataset has {len(images)} Image columns. Give it one, as with cast_column('image', Image())."
        )
    image = "image" if "image" in images else images[0]
    dataset = dataset.with_format(None).cast_column(image, FEATURES["image"])

    typed = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
    label = "label" if "label" in features else typed[0] if len(typed) == 1 else None
    values = dataset[label][:] if label else [None] * len(rows)
    class_names = sorted({value for value in values if isinstance(value, str) and value.strip()})
    if label in typed:
        class_names = features[label].names
        values = [class_names[value] if value is not None and value >= 0 else None for value in values]

    names = dataset["file_name"][:] if "file_name" in features else _stored_names(dataset, image)
    texts = dataset["caption"][:] if "caption" in features else [None] * len(rows)
    table = dataset.select_columns(image)
    table = table if image == "image" else table.rename_column(image, "image")
    table = table.add_column("file_name", [str(name) for name in names], feature=FEATURES["file_name"])
    captions = [caption_text(text, f"row {row}") for row, text in enumerate(texts)]
    table = table.add_column("caption", captions, feature=FEATURES["caption"])
    return Target(table, [(value,) if isinstance(value, str | int) else () for value in values], class_names)


def _stored_names(dataset: datasets.Dataset, column: str) -> Sequence[object]:
    """The images' own paths below their common folder, where they tell the rows apart; else row numbers."""
    paths = [cell and cell["path"] for cell in dataset[column]]
    if not paths or not all(paths) or len(set(paths)) < len(paths):
        return range(len(paths))
    files = [Path(path).absolute() for path in paths]
    common = os.path.commonpath([file.parent for file in files])
    return [file.relative_to(common).as_posix() for file in files]


def _from_files(root: Path, names: list[str], clues: list[tuple[str | int, ...]], class_names: list[str]) -> Target:
    for name in names:
        if re.search("[\ud800-\udfff]", name):
            raise UserError(f"The file name {name!a} in {root} is not UTF-8. Rename the file.")
    columns = {"file_name": names, "image": [str(root / name) for name in names], "caption": [None] * len(names)}
    return Target(datasets.Dataset.from_dict(columns, features=FEATURES), clues, class_names, root)


def _from_folder(root: Path) -> Target:
    names = sorted(path.relative_to(root).as_posix() for path in _walk(root, {root.resolve()}))
    folders = _class_folders(names)
    return _from_files(root, names, list(folders), sorted({path[0] for path in folders if path}))


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name not in _LITTER]
    # Real folders go first, so that one is never listed under the name of a link to it.
    for entry in sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name)):
        path = Path(entry.path)
        if not path.is_dir():
            if path.suffix.lower() in EXTENSIONS:
                yield path
        elif (real := path.resolve()) not in visited and real not in folder.resolve().parents:
            visited.add(real)
            yield from _walk(path, visited)


def _class_folders(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Each file's folders, from the level at which they can be classes: below splits and a wrapping folder."""
    folders = [PurePosixPath(name).parts[:-1] for name in names]
    while True:
        tops = {path[0].lower() for path in folders if path}
        wraps = len(tops) == 1 and any(len(path) > 1 for path in folders)
        if not tops or not (wraps or tops <= _SPLITS):
            return folders
        folders = [path[1:] for path in folders]


def _from_list(path: Path, root: Path) -> Target:
    labels: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
        if match := _LIST_LINE.fullmatch(line):
            labels[PurePosixPath(match[1].replace("\\", "/")).as_posix()] = match[2] or ""
        elif labels and line.strip(",;") and not line.startswith("#"):
            raise UserError(f"{path}, line {number}: {line[:60]!r} names no image. Write `path` or `path label`.")
    names = list(labels)
    if names and not any((root / name).exists() for name in names):
        raise UserError(f"{path} lists {names[0]!r}, which is not in {root}. Name the images' folder with --root.")

    folders = _class_folders(names)
    class_names = sorted({folder[0] for folder in folders if folder})
    clues: list[tuple[str | int, ...]] = list(folders)
    if all(label.removeprefix("-").isdecimal() for label in labels.values() if label) and any(labels.values()):
        # The benchmarks number their class folders. A folder's name holds in any class order; its number does not.
        pairs = {(folder[:1], label) for folder, label in zip(folders, labels.values(), strict=True)}
        if not len(pairs) == len(class_names) == len(set(labels.values())):
            folders, class_names = [()] * len(names), []
        clues = [
            (*folder, int(label)) if label else folder for folder, label in zip(folders, labels.values(), strict=True)
        ]
    elif any(labels.values()):
        clues = [(label,) for label in labels.values()]
        class_names = sorted(set(labels.values()) - {""})
    return _from_files(root, names, clues, class_names)
