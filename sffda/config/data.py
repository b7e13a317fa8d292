"""How DATA is read. This module does not import torch."""

import re
from pathlib import Path
from typing import Annotated, Any, Final

from pydantic import BeforeValidator

from sffda.config.options import LocalPath, Options, Texts

IN_MEMORY: Final = "<Dataset>"  # what run.yaml says for DATA that was no file
_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".parquet", ".jpg", ".jpeg", ".png", ".zip", ".tar", ".gz", ".jsonl")


def is_hub_id(data: object) -> bool:
    """Whether DATA is `owner/name`, and is not a path or a mistyped one, whose first folder would exist."""
    if not (isinstance(data, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data, re.ASCII)):
        return False
    return not (Path(data).parent.exists() or data.lower().endswith(_FILE_SUFFIXES))


def _conditions(value: Any) -> Any:
    return [f"{column}={wanted}" for column, wanted in value.items()] if isinstance(value, dict) else value


class DataOptions(Options):
    """What goes with DATA."""

    root: LocalPath | None = None
    """The folder that a list file's paths start from, if not the file's own."""

    captions: LocalPath | None = None
    """A caption for each image: JSONL or CSV with file_name and caption, or a JSON object from path to caption."""

    split: str | None = None
    """A dataset's split, if it has several."""

    subset: str | None = None
    """A Hub dataset's configuration, if it has several."""

    revision: str | None = None
    """A Hub dataset's branch, tag or commit."""

    streaming: bool = False
    """Read a Hub dataset's parquet or tar shards over the network as they are needed, without downloading it."""

    filter: Annotated[Texts | None, BeforeValidator(_conditions)] = None
    """Keep a dataset's rows with COLUMN=VALUE. Repeat the flag for more values or columns."""

    image_column: str | None = None
    """A dataset's images. By default, its one column of images."""

    label_column: str | None = None
    """A dataset's labels. By default `label`, or its one ClassLabel."""

    caption_column: str | None = None
    """A dataset's captions. By default `caption`."""

    file_name_column: str | None = None
    """A dataset's file names. By default `file_name`, or the images' own paths."""

    first_label: int | None = None
    """Where labels are numbers: the one for the first class. By default 0 or 1, if the labels show which."""
