"""DATA that is a table: a Hub dataset, parquet or a `datasets.Dataset`."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet
from datasets.data_files import DataFilesDict, get_data_patterns
from datasets.exceptions import DatasetGenerationError
from huggingface_hub.errors import HTTPError

from sffda.config.data import DataOptions
from sffda.data.captions import caption_text
from sffda.data.parquet import has_small_groups, is_image_feature, read_in_place
from sffda.data.prompts import spoken
from sffda.data.storage import own_name
from sffda.data.target import FEATURES, Target, as_clues, with_text_column
from sffda.errors import UserError, examples, first_line, suggestion

SPLIT = "target"  # the one that `sffda dataset` writes


def open_table(source: str | Path, options: DataOptions, in_place: bool = False) -> datasets.Dataset:
    """A Hub id, a parquet file, or a folder of parquet files or from `save_to_disk`.

    Local parquet is copied into the cache of `datasets`, unless it may be read `in_place`, which is slow out of order.
    """
    with explained(source):
        if isinstance(source, str):
            loaded = datasets.load_dataset(source, options.subset, split=options.split, revision=options.revision)
            return loaded if isinstance(loaded, datasets.Dataset) else _chosen_split(loaded, source, options)
        return _load_local(source, options, in_place)


def streamed_files(source: str, options: DataOptions) -> tuple[list[str], datasets.Features | None]:
    """The addresses of a Hub dataset's shards, and the features that its card gives."""
    builder = datasets.load_dataset_builder(source, options.subset, revision=options.revision)
    files = list(_chosen_split(builder.config.data_files, source, options))
    if {Path(file).suffix for file in files} not in ({".parquet"}, {".tar"}):
        raise UserError(f"{source} is neither parquet nor plain tar shards. Leave out --streaming, to download it.")
    return files, builder.info.features


@contextmanager
def explained(source: str | Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, HTTPError, DatasetGenerationError) as error:
        if isinstance(source, Path):
            raise UserError(f"Cannot read the dataset {source}: {first_line(error)}. Check the files.") from error
        fix = "Give its images." if isinstance(error, RuntimeError) else "Check the name, the network and your token."
        message = f"There is no folder {source!r}, and the Hub dataset did not load: {first_line(error)}. {fix}"
        raise UserError(message) from error


def _chosen_split[T](splits: Mapping[str, T], source: str | Path, options: DataOptions) -> T:
    split = options.split or SPLIT
    if split == SPLIT and len(splits) == 1:
        return next(iter(splits.values()))
    if split not in splits:
        raise UserError(f"{source} has the splits {examples(map(str, splits), 8)}. Choose one with --split.")
    return splits[split]


def _load_local(path: Path, options: DataOptions, in_place: bool) -> datasets.Dataset:
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        loaded = datasets.load_from_disk(path)
        return loaded if isinstance(loaded, datasets.Dataset) else _chosen_split(loaded, path, options)
    card = path / "README.md"
    features = None
    if path.is_file():
        files = [str(path)]
    elif glob.escape(str(path)) == str(path) and card.exists() and b"data_files:" in card.read_bytes():
        builder = datasets.load_dataset_builder(str(path), options.subset)  # It would take brackets for a pattern.
        files = _chosen_split(builder.config.data_files, path, options)
        features = builder.info.features
    else:  # Without a card that names the files, `datasets` could take a banner for the data.
        base = glob.escape(str(path / (options.subset or "")))
        splits = DataFilesDict.from_patterns(get_data_patterns(base), base, allowed_extensions=[".parquet"])
        files = _chosen_split(splits, path, options)
    if in_place and all(map(has_small_groups, files)):
        return read_in_place(files, features)
    return datasets.Dataset.from_parquet(list(map(glob.escape, files)), features=features)


def count_images(parquet: Path) -> int:
    """Its rows, if it has a column of bytes. A damaged file counts as one, so that it is reported if it is alone."""
    try:
        metadata = pyarrow.parquet.read_metadata(parquet)
    except OSError, ValueError:
        return 1
    return metadata.num_rows if "binary" in str(metadata.schema.to_arrow_schema().types) else 0


def from_dataset(dataset: datasets.Dataset, options: DataOptions) -> Target:
    """Columns are those that the options name. Otherwise images and labels are found by type, and texts by name."""
    dataset = dataset.with_format(None)
    features = dataset.features
    names = dataset.column_names
    if options.filter:
        rows = matching_rows(len(dataset), lambda name: _values(dataset, choose_column(names, name)), options.filter)
        dataset = dataset.select(rows)

    pictures = [name for name in names if is_image_feature(features[name])]
    image = choose_column(names, options.image_column, "image" if "image" in pictures else "", pictures)
    if image not in pictures:
        raise UserError(
            f"Cannot tell which of the columns {examples(features, 8)} holds the images. "
            "Name one of type Image with --image-column."
        )
    table = dataset.select_columns(image).cast_column(image, FEATURES["image"])
    table = table if image == "image" else table.rename_column(image, "image")

    typed = [name for name in names if isinstance(features[name], datasets.ClassLabel)]
    label = choose_column(names, options.label_column, "label", typed) or choose_column(names, None, "cls")
    values = _values(dataset, label)
    found = sorted({value for value in values if isinstance(value, str) and value.strip()})

    named = choose_column(names, options.file_name_column, "file_name") or choose_column(names, None, "__key__")
    table = with_text_column(table, "file_name", list(map(str, dataset[named][:] if named else _stored_names(table))))
    texts = _values(dataset, choose_column(names, options.caption_column, "caption"))
    table = with_text_column(table, "caption", [caption_text(text, f"row {row}") for row, text in enumerate(texts)])
    return Target(table, list(map(as_clues, values)), features[label].names if label in typed else found)


def choose_column(names: Sequence[str], named: str | None, usual: str = "", typed: Sequence[str] = ()) -> str | None:
    """The column that the user `named`, else the `usual` one, else the only one of its type."""
    if named and named not in names:
        raise UserError(f"DATA has no column {named!r}. {suggestion(named, names, f'It has {examples(names, 8)}.')}")
    if named or usual in names:
        return named or usual
    return typed[0] if len(typed) == 1 else None


def _values(dataset: datasets.Dataset, column: str | None) -> list[Any]:
    """A column, with a `ClassLabel`'s names in place of its numbers."""
    if column is None:
        return [None] * len(dataset)
    feature = dataset.features[column]
    if not isinstance(feature, datasets.ClassLabel):
        return dataset[column][:]
    return [feature.names[value] if value is not None and value >= 0 else None for value in dataset[column][:]]


def matching_rows(count: int, read_column: Callable[[str], list[Any]], conditions: list[str]) -> list[int]:
    """Of `count` rows, those that have one of the wanted values in each column of the COLUMN=VALUE `conditions`."""
    wanted = defaultdict(list)
    for condition in conditions:
        column, equals, value = map(str.strip, condition.partition("="))
        if not (column and equals):
            raise UserError(f"The filter {condition!r} is not COLUMN=VALUE. Write one such as domain=Art.")
        wanted[column].append(value)
    rows = list(range(count))
    for column, choices in wanted.items():
        values = list(map(str, read_column(column)))
        present = sorted({values[row] for row in rows})
        kept = set()
        for choice in choices:
            matches = {choice} if choice in present else {value for value in present if spoken(value) == spoken(choice)}
            if not matches:
                raise UserError(f"No row has {column}={choice}. Choose from {examples(present, 8)}.")
            kept |= matches
        rows = [row for row in rows if values[row] in kept]
    return rows


def _stored_names(table: datasets.Dataset) -> Sequence[object]:
    """The images' own paths below their common folder, where they tell the rows apart; else row numbers."""
    paths = list(map(own_name, table["image"]))
    if not paths or not all(paths) or len(set(paths)) < len(paths):
        return range(len(paths))
    folders = {folder: Path(folder).absolute() for folder in {os.path.split(path)[0] for path in paths}}
    common = os.path.commonpath(list(folders.values()))
    below = {name: folder.relative_to(common).parts for name, folder in folders.items()}
    return ["/".join([*below[folder], name]) for folder, name in map(os.path.split, paths)]
