"""Parquet files as a dataset whose images stay where they are, until their row group is read."""

import re
from collections.abc import Sequence
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet

from sffda.data.storage import in_parquet, open_file
from sffda.data.target import FEATURES, as_dataset

MAX_GROUP_BYTES = 200_000_000  # Each worker holds two row groups.
_BULKY = re.compile("binary|<.*(float|double)")  # Arrow's types of media and of embeddings


def is_image_feature(feature: Any) -> bool:
    """Parquet from other tools holds images as bytes, alone or beside a path."""
    stored = isinstance(feature, dict) and "bytes" in feature
    return stored or isinstance(feature, datasets.Image) or getattr(feature, "dtype", "") in ("binary", "large_binary")


def has_small_groups(file: str) -> bool:
    metadata = pyarrow.parquet.read_metadata(file)
    return all(metadata.row_group(group).total_byte_size <= MAX_GROUP_BYTES for group in range(metadata.num_row_groups))


def read_in_place(files: Sequence[str], features: datasets.Features | None = None) -> datasets.Dataset:
    """Only the small columns are read now, and the images' names. A card's `features` outrank the files'."""
    tables = []
    for file in files:
        with open_file(file) as opened:
            parquet = pyarrow.parquet.ParquetFile(opened)
            features = features or datasets.Features.from_arrow_schema(parquet.schema_arrow)
            tables.append(_table(file, parquet, features))
    return as_dataset(pyarrow.concat_tables(tables))


def _table(file: str, parquet: pyarrow.parquet.ParquetFile, features: datasets.Features) -> pyarrow.Table:
    pictures = [name for name, feature in features.items() if is_image_feature(feature)]
    types = {field.name: str(field.type) for field in features.arrow_schema}
    plain = {name: feature for name, feature in features.items() if not _BULKY.search(types[name])}
    values = parquet.read(list(plain))
    columns = {name: values[name] for name in plain}
    metadata = parquet.metadata
    places = [(at, row) for at in range(metadata.num_row_groups) for row in range(metadata.row_group(at).num_rows)]
    for picture in pictures:
        paths = parquet.read([f"{picture}.path"]).flatten()
        names = paths.column(0).to_pylist() if paths.num_columns else [None] * len(places)
        columns[picture] = [in_parquet(file, picture, *place, name) for place, name in zip(places, names, strict=True)]
    schema = datasets.Features(plain | dict.fromkeys(pictures, FEATURES["image"])).arrow_schema
    return pyarrow.table(columns, schema=schema)
