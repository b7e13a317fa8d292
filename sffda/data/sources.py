"""DATA in each of its forms: a folder, a list file, an archive, a table, or images in memory."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import datasets
from PIL import Image

from sffda.config.data import DataOptions, is_hub_id
from sffda.config.options import flag
from sffda.data.archives import from_archives, is_archive
from sffda.data.captions import caption_text
from sffda.data.folders import is_image, list_files
from sffda.data.images import EXTENSIONS
from sffda.data.layout import read_layout
from sffda.data.lists import Columns, read_columns, read_list
from sffda.data.memory import stored_image
from sffda.data.parquet import read_in_place
from sffda.data.tables import (
    choose_column,
    count_images,
    explained,
    from_dataset,
    matching_rows,
    open_table,
    streamed_files,
)
from sffda.data.target import FEATURES, Target, as_clues, concatenate, file_dataset
from sffda.errors import UserError, examples
from sffda.files import SURROGATE, field_name

type Source = str | Path | Image.Image | datasets.Dataset
type Data = Source | Sequence[Source]

_METADATA = ("metadata.csv", "metadata.jsonl")  # as in the image folders of `datasets`
_FOR_ANY_DATA = {"root", "captions", "filter", "first_label", "streaming"}
_COLUMN_OPTIONS = {"label_column", "caption_column", "file_name_column"}


def load_target(
    data: Data,
    root: str | Path | None = None,
    captions: str | Path | None = None,
    *,
    one_pass: bool = False,
    **keywords: Any,
) -> Target:
    """Find DATA's images without decoding them, and join a caption file to them. The keywords are `DataOptions`.

    For `one_pass`, all processes make this call and will read their shares in order, so no shard need be copied.
    """
    options = DataOptions(root=root, captions=captions, **keywords)
    sources = list(data) if isinstance(data, list | tuple) else [data]
    if not sources:
        raise UserError("DATA is an empty list. Give at least one image.")
    is_one = len(sources) == 1
    target = _from_source(sources[0], options, one_pass) if is_one else _from_sources(sources, options, one_pass)
    target = replace(target, first_label=options.first_label)
    return target.with_caption_file(options.captions) if options.captions else target


def is_on_disk(data: Data) -> bool:
    """Whether run.yaml can name it."""
    return all(isinstance(part, str | Path) for part in (data if isinstance(data, list | tuple) else [data]))


def _from_sources(sources: list[Source], options: DataOptions, one_pass: bool) -> Target:
    """Files keep their paths below the folder that they share. Images in memory are numbered."""
    paths = [Path(source).expanduser().absolute() for source in sources if _is_path(source)]  # type: ignore[arg-type]
    if all(isinstance(source, Image.Image) for source in sources):
        return _from_images(sources)
    if len(paths) < len(sources):
        parts = [_from_source(source, options, one_pass) for source in sources]
        return concatenate(parts, [str(number) for number in range(len(parts))])
    paths = [Path(os.path.normpath(path)) for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    names = [path.relative_to(root).as_posix() for path in paths]
    if all(path.suffix.lower() in EXTENSIONS for path in paths):
        return _filtered(_from_files(root, names), options)
    if all(path.suffix.lower() == ".tar" and path.is_file() for path in paths):
        return _filtered(from_archives(list(dict.fromkeys(paths)), root, one_pass), options)
    parts = [_from_source(path, options, one_pass) for path in paths]
    if not all(part.root and part.root.is_relative_to(root) for part in parts):
        return concatenate(parts, names)
    joined = concatenate(parts, [Path(str(part.root)).relative_to(root).as_posix() for part in parts])
    if joined.class_names or joined.doubt:
        return replace(joined, root=root)
    return replace(_from_files(root, joined.file_names), dataset=joined.dataset)  # Each folder may be a class.


def _is_path(source: object) -> bool:
    return isinstance(source, str | Path) and not is_hub_id(source)


def _from_source(source: Source, options: DataOptions, one_pass: bool) -> Target:
    if isinstance(source, Image.Image):
        return _from_images([source])
    if isinstance(source, datasets.Dataset):
        target = from_dataset(source, options)
    elif not isinstance(source, str | Path):
        raise UserError(f"DATA is a {type(source).__name__}. Give paths, PIL images or a datasets.Dataset.")
    elif is_hub_id(source):
        target = _streamed(str(source), options, one_pass) if options.streaming else _from_table(source, options)
    elif (path := Path(source).expanduser().absolute()).exists():
        target = (_from_folder if path.is_dir() else _from_file)(path, options, one_pass)
    else:
        raise UserError(f"There is no {source}. Give a folder of images, a list file, an archive, parquet or a Hub id.")
    if not target:
        raise UserError(f"Found no images in {source}. Give files of these types: {' '.join(sorted(EXTENSIONS))}.")
    return target


def _from_table(source: str | Path, options: DataOptions, in_place: bool = False) -> Target:
    return from_dataset(open_table(source, options, in_place), options)


def _streamed(source: str, options: DataOptions, one_pass: bool) -> Target:
    with explained(source):
        files, features = streamed_files(source, options)
        if not files[0].endswith(".tar"):
            return from_dataset(read_in_place(files, features), options)
        target = from_archives(files, os.path.commonpath([Path(file).parent for file in files]), one_pass)
    return _filtered(target, options.model_copy(update=dict.fromkeys(("split", "subset", "revision"))))


def _from_images(images: Sequence[Any]) -> Target:
    names = [str(number) for number in range(len(images))]
    columns = {"file_name": names, "image": list(map(stored_image, images)), "caption": [None] * len(images)}
    return Target(datasets.Dataset.from_dict(columns, features=FEATURES), [()] * len(images), [])


def _from_file(path: Path, options: DataOptions, one_pass: bool) -> Target:
    if path.suffix.lower() == ".parquet":
        return _from_table(path, options, one_pass)
    if path.suffix.lower() == ".py":
        raise UserError(f"{path} is a dataset script, and none is run. Give the images that it loads.")
    if is_archive(path.name):
        return _filtered(from_archives([path], path.parent), options)
    if is_image(path.name, path.parent):
        return _filtered(_from_files(path.parent, [path.name]), options)
    _refuse_unused(options, _COLUMN_OPTIONS)
    return _from_columns(options.root or path.parent, read_list(path, options), options)


def _from_folder(root: Path, options: DataOptions, one_pass: bool) -> Target:
    """Where a folder has images both loose and in tables, DATA is whichever are more: a clone has its banner too."""
    files = list_files(root)
    names = [name for name in files if is_image(name, root)]
    others = sorted(set(files).difference(names))
    tables = [root / name for name in others if name.lower().endswith(".parquet")]
    if {"state.json", "dataset_dict.json"}.intersection(others) or sum(map(count_images, tables)) > len(names):
        return _from_table(root, options, one_pass)
    archives = [root / name for name in others if is_archive(name)]
    if archives and len(names) <= 1:
        return _filtered(from_archives(archives, root, one_pass), options)
    if not names and f"{root.name}.py" in files:
        raise UserError(f"{root / root.name}.py is a dataset script, and none is run. Give the images that it loads.")

    metadata = {name: read_columns(root / name, options) for name in others if PurePosixPath(name).name in _METADATA}
    metadata = {name: columns for name, columns in metadata.items() if columns}
    if metadata:
        _refuse_unused(options, {*_COLUMN_OPTIONS, "split"})
        chosen = [name for name in names if not options.split or name.startswith(f"{options.split}/")]
        target = _from_columns(root, _joined(chosen, metadata), options)
    else:
        target = _filtered(_from_files(root, names), options)
    return replace(target, left_out=tuple(name for name in others if name not in metadata))


def _joined(names: list[str], metadata: dict[str, Any]) -> Columns:
    """The cells of each image, from the metadata files of its folders. An image that they lack has none."""
    rows = {}
    for file, columns in metadata.items():
        for cells in zip(*columns.values(), strict=True):
            row = dict(zip(columns, cells, strict=True))
            rows[(PurePosixPath(file).parent / row["file_name"].replace("\\", "/")).as_posix()] = row
    headings = {heading for columns in metadata.values() for heading in columns}
    return {heading: [rows.get(name, {}).get(heading) for name in names] for heading in headings} | {"file_name": names}


def _from_files(root: Path, names: list[str]) -> Target:
    for name in filter(SURROGATE.search, names):
        raise UserError(f"The file name {name!a} in {root} is not UTF-8. Rename the file.")
    layout = read_layout(names)
    folder = str(root / "_")[:-1]
    dataset = file_dataset(names, [name if os.path.isabs(name) else folder + name for name in names])  # noqa: PTH117
    return Target(dataset, list(layout.folders), layout.class_names, root, doubt=layout.doubt)


def _from_columns(root: Path, columns: Columns, options: DataOptions) -> Target:
    def cells(named: str | None, usual: str) -> list[Any]:
        return columns.get(choose_column(list(columns), named and field_name(named), usual) or "", [])

    target = _with_labels(_from_files(root, columns["file_name"]), cells(options.label_column, "label"))
    if captions := cells(options.caption_column, "caption"):
        target = target.with_captions(list(map(caption_text, captions, map(repr, target.file_names), strict=True)))
    if all(condition.startswith("label=") for condition in options.filter or ()):
        return _of_labels(target, options.filter or [])
    return target.select(matching_rows(len(target), lambda name: cells(name, ""), options.filter or []))


def _with_labels(target: Target, cells: list[Any]) -> Target:
    """The files' own labels take the place of their folders."""
    clues = list(map(as_clues, cells))
    if not any(clues):
        return target
    if not all(isinstance(clue[-1], int) for clue in clues if clue):
        return replace(target, clues=clues, class_names=sorted({str(clue[0]) for clue in clues if clue}), doubt="")
    clues = [clue[-1:] if clue and clue[0] == str(clue[-1]) else clue for clue in clues]
    # The benchmarks number their class folders. A folder's name holds in any class order; its number does not.
    pairs = {(folders[:1], clue[-1:]) for folders, clue in zip(target.clues, clues, strict=True)}
    if len(pairs) == len(target.class_names) == len({number for _, number in pairs}):
        return replace(target, clues=[folders + clue for folders, clue in zip(target.clues, clues, strict=True)])
    return replace(target, clues=clues, class_names=[], doubt="its labels are numbers")


def _filtered(target: Target, options: DataOptions) -> Target:
    _refuse_unused(options, set())
    if not all(condition.startswith("label=") for condition in options.filter or ()):
        raise UserError("Image files can be filtered only by label. Write --filter label=NAME.")
    return _of_labels(target, options.filter or [])


def _of_labels(target: Target, conditions: list[str]) -> Target:
    if not (wanted := [condition.removeprefix("label=") for condition in conditions]):
        return target
    labels = target.named_labels(wanted)
    if absent := set(range(len(wanted))).difference(labels):
        raise UserError(f"No image has the label {wanted[min(absent)]!r}. Choose from {examples(target.class_names)}.")
    return target.select([row for row, label in enumerate(labels) if label is not None])


def _refuse_unused(options: DataOptions, used: set[str]) -> None:
    for name in options.model_dump(exclude_none=True, exclude=_FOR_ANY_DATA | used):
        raise UserError(f"{flag(name)} is for a dataset, and DATA holds image files. Leave it out.")
