"""The user's images, with what is known about them."""

import random
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

import datasets
import pyarrow
import xxhash

from sffda.data.captions import read_captions
from sffda.data.classes import Classes, ClassSpec, are_numbered_alike, class_finder, read_classes
from sffda.data.joining import join_captions
from sffda.data.storage import UnreadableImage, content, content_key, unreadable_key
from sffda.errors import UserError, examples

KEY = "sffda_key"
FEATURES = datasets.Features(
    file_name=datasets.Value("string"), image=datasets.Image(decode=False), caption=datasets.Value("string")
)


type Clues = tuple[str | int, ...]


@dataclass(frozen=True)
class Target:
    """Images of the target domain.

    Attributes:
        dataset: The columns of `FEATURES`. It holds no labels, and is all that training sees.
        clues: For each image, what may be its label, best first: folder names, or a label column's value.
        class_names: The class names that the data itself suggests.
        root: The folder that file names are relative to.
        doubt: Why the data suggests no class names, if it can be read in two ways.
        left_out: The files beside the images that are of other types.
        first_label: The number that stands for the first class, if the user said so.
        whole: The clues of the whole set, if this is a part. Only those show how the classes are numbered.
    """

    dataset: datasets.Dataset
    clues: list[Clues]
    class_names: list[str]
    root: Path | None = None
    doubt: str = ""
    left_out: tuple[str, ...] = ()
    first_label: int | None = None
    whole: list[Clues] | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def file_names(self) -> list[str]:
        return read_column(self.dataset, "file_name")

    @cached_property
    def captions(self) -> list[str | None]:
        return read_column(self.dataset, "caption")

    def classes(self, spec: ClassSpec | None) -> Classes:
        """The classes that the user gave, else those that the data suggests."""
        if spec is not None:
            return read_classes(spec)
        if self.doubt:
            raise UserError(f"Cannot tell the classes from DATA: {self.doubt}. Name them with --classes a,b.")
        if len(self.class_names) < 2:
            raise UserError("Found no class names. Give two or more with --classes a,b, or a subfolder for each.")
        if are_numbered_alike(self.class_names):
            found = examples(self.class_names)
            raise UserError(f"The labels {found} look like ids or numbers. Name the classes with --classes a,b.")
        return read_classes(self.class_names)

    def labels(self, class_names: Sequence[str], open_set: bool = False) -> list[int | None]:
        """Each image's class, where a clue names or numbers one. For evaluation only.

        In an `open_set` the last class is "unknown". If the clues are labels at all, it is that of any other clue.
        """
        known = class_names[:-1] if open_set else class_names
        labels = self._labels(self._named(known) or self._numbered(len(known), open_set))
        if not open_set:
            return labels
        if all(label is None for label in labels):
            return self.named_labels(class_names)
        pairs = zip(labels, self.clues, strict=True)
        return [len(known) if label is None and clues and clues[-1] != -1 else label for label, clues in pairs]

    def named_labels(self, class_names: Sequence[str]) -> list[int | None]:
        """Each image's class, where a clue spells its name."""
        return self._labels(self._named(class_names))

    @cached_property
    def _distinct_clues(self) -> set[str | int]:
        return {clue for clues in self.whole or self.clues for clue in clues}

    def _labels(self, classes: dict[str | int, int]) -> list[int | None]:
        return [next((classes[clue] for clue in clues if clue in classes), None) for clues in self.clues]

    def _named(self, class_names: Sequence[str]) -> dict[str | int, int]:
        find = class_finder(class_names)
        named = {clue: index for clue in self._distinct_clues if (index := find(str(clue))) is not None}
        if all(clue in named for clue in self._distinct_clues if isinstance(clue, int) and clue >= 0):
            return named  # Numbers are names only if all of them are, as digits are.
        return {clue: index for clue, index in named.items() if isinstance(clue, str)}

    def _numbered(self, count: int, open_set: bool) -> dict[str | int, int]:
        """Numbers are positions in the list of `count` classes, counted from 0 or from 1."""
        clues = self._distinct_clues
        numbers: dict[str | int, int] = {clue: clue for clue in clues if isinstance(clue, int) and clue >= 0}
        from_folders = not numbers
        numbers = numbers or {clue: int(clue) for clue in clues if re.fullmatch("[0-9]{1,9}", str(clue))}
        low = min(numbers.values(), default=0)
        high = max(numbers.values(), default=0)
        if self.first_label is not None:
            first = self.first_label
        elif (low == 0 and (high < count or open_set)) or (low, high) == (1, count):
            first = low
        elif from_folders:  # They may be years, or a camera's.
            return {}
        else:
            raise UserError(
                f"The labels are numbers from {low} to {high}, and there are {count} classes. "
                "Say which number is the first class with --first-label."
            )
        return {clue: number - first for clue, number in numbers.items() if 0 <= number - first < count}

    def keyed(self) -> Self:
        """With a column of the images' content hashes, so that each file is hashed once and a change is noticed."""
        return self if self.is_keyed else self._with(KEY, image_keys(self.dataset))

    @property
    def is_keyed(self) -> bool:
        return KEY in self.dataset.column_names

    def digest(self) -> str:
        return files_digest(self.file_names, image_keys(self.dataset))

    def sample(self, limit: int | None, seed: int = 0) -> list[int]:
        """At most `limit` rows, chosen at random, in order."""
        return sorted(random.Random(seed).sample(range(len(self)), min(limit or len(self), len(self))))

    def select(self, rows: Sequence[int]) -> Self:
        if len(rows) == len(self) and list(rows) == list(range(len(self))):
            return self
        clues = [self.clues[row] for row in rows]
        return replace(self, dataset=self.dataset.select(rows), clues=clues, whole=self.whole or self.clues)

    def with_captions(self, captions: Sequence[str | None]) -> Self:
        return self._with("caption", captions)

    def with_caption_file(self, path: Path) -> Self:
        rows = read_captions(path)
        captions = join_captions(rows, self.file_names, path, self.root)
        if not any(captions):
            found = f"it has {rows[0][0]!r}" if rows else "it has no captions"
            raise UserError(
                f"No caption in {path} matches an image: {found}, and the images are named like "
                f"{self.file_names[0]!r}. Give each caption its image's path."
            )
        return self.with_captions(captions)

    def _with(self, column: str, texts: Sequence[str | None]) -> Self:
        return replace(self, dataset=with_text_column(self.dataset, column, texts))


def files_digest(file_names: Sequence[str], keys: Sequence[str]) -> str:
    """A hash of some images' names and content."""
    return xxhash.xxh3_128_hexdigest(repr(sorted(zip(file_names, keys, strict=True))).encode())


def as_clues(label: object) -> Clues:
    """From a cell of a label column. Digits may be a class's name or its number."""
    text = "" if label is None or isinstance(label, list | dict) or label != label else str(label).strip()
    if re.fullmatch(r"-?[0-9]{1,9}(\.0)?", text):
        return (text, int(float(text))) if isinstance(label, str) else (int(float(text)),)
    return (text,) if text else ()


def concatenate(parts: Sequence[Target], folders: Sequence[str], distinct: bool = True) -> Target:
    """One target, in which each part's images are named as if they lay in its folder."""
    names = [
        PurePosixPath(folder, name).as_posix()
        for part, folder in zip(parts, folders, strict=True)
        for name in part.file_names
    ]
    dataset = datasets.concatenate_datasets([part.dataset.select_columns(["image", "caption"]) for part in parts])
    joined = Target(
        with_text_column(dataset, "file_name", names),
        [clues for part in parts for clues in part.clues],
        list(dict.fromkeys(name for part in parts for name in part.class_names)),
        doubt=next((part.doubt for part in parts if part.doubt), ""),
        left_out=tuple(name for part in parts for name in part.left_out),
    )
    firsts: dict[str, int] = {}
    return joined.select([row for row, name in enumerate(names) if firsts.setdefault(name, row) == row or not distinct])


def as_dataset(table: pyarrow.Table) -> datasets.Dataset:
    """`datasets` would hash all of the table, for a cache that is never asked about it."""
    return datasets.Dataset(table, fingerprint=secrets.token_hex(8))


def file_dataset(names: Sequence[str], paths: Sequence[str]) -> datasets.Dataset:
    nothing = pyarrow.nulls(len(names))
    images = pyarrow.StructArray.from_arrays([nothing, pyarrow.array(paths, pyarrow.string())], ["bytes", "path"])
    return as_dataset(
        pyarrow.table({"file_name": names, "image": images, "caption": nothing}).cast(FEATURES.arrow_schema)
    )


def read_column(dataset: datasets.Dataset, column: str) -> list[Any]:
    """In pieces, since a selection of rows is gathered one by one, at a kilobyte each."""
    pieces = dataset.select_columns(column).with_format("arrow").iter(10_000)
    return [value for piece in pieces for value in piece[column].to_pylist()]


def with_text_column(dataset: datasets.Dataset, column: str, texts: Sequence[str | None]) -> datasets.Dataset:
    others = dataset.select_columns([name for name in dataset.column_names if name != column])
    values = pyarrow.array(texts, pyarrow.string())
    return others.add_column(column, values, new_fingerprint=secrets.token_hex(8))


def stored_images(dataset: datasets.Dataset) -> datasets.Dataset:
    """Its undecoded images, and their keys if it has them."""
    images = dataset.select_columns([name for name in ("image", KEY) if name in dataset.column_names]).with_format(None)
    return images if images.features["image"] == FEATURES["image"] else images.cast_column("image", FEATURES["image"])


def image_keys(dataset: datasets.Dataset) -> list[str]:
    """A hash of each image's content. A file that cannot be read gets a key of its own."""
    if KEY in dataset.column_names:
        return read_column(dataset, KEY)
    keys: list[str] = []
    for image in stored_images(dataset)["image"]:
        try:
            keys.append(content_key(content(image)))
        except UnreadableImage:
            keys.append(unreadable_key(len(keys)))
    return keys
