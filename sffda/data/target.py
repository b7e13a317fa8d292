"""The user's images, with what is known about them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import datasets
import xxhash

from sffda.data.captions import read_captions
from sffda.data.classes import class_finder
from sffda.data.images import digest
from sffda.data.joining import join_by_path
from sffda.errors import UserError

KEY = "sffda_key"
FEATURES = datasets.Features(
    file_name=datasets.Value("string"), image=datasets.Image(decode=False), caption=datasets.Value("string")
)


@dataclass(frozen=True)
class Target:
    """Images of the target domain.

    Attributes:
        dataset: The columns of `FEATURES`. It holds no labels, and is all that training sees.
        clues: For each image, the words that may be its label, best first: folder names, or a label column's value.
        class_names: The class names that the data itself suggests.
        root: The folder that file names are relative to.
        left_out: The suffix of each picture or film in the folder whose type is not read.
    """

    dataset: datasets.Dataset
    clues: list[tuple[str | int, ...]]
    class_names: list[str]
    root: Path | None = None
    left_out: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def file_names(self) -> list[str]:
        return self.dataset["file_name"][:]

    @cached_property
    def captions(self) -> list[str | None]:
        return self.dataset["caption"][:]

    def labels(self, class_names: Sequence[str], open_set: bool = False) -> list[int | None]:
        """Each image's class, where a clue names one. For evaluation only.

        In an `open_set` the last class is "unknown". If the clues are labels at all, it is that of any other clue.
        """
        if open_set:
            labels = self.labels(class_names[:-1])
            if all(label is None for label in labels):
                return self.labels(class_names)
            pairs = zip(labels, self.clues, strict=True)
            return [
                len(class_names) - 1 if label is None and any(map(_is_label, clues)) else label
                for label, clues in pairs
            ]
        find = class_finder(class_names)
        words = {clue for clues in self.clues for clue in clues if isinstance(clue, str)}
        known: dict[str | int, int | None] = {word: find(word) for word in words}
        if all(index is None for index in known.values()):
            # Numbers are the last resort: positions in the class list, unless they are its names, as digits are.
            numbers = {clue for clues in self.clues for clue in clues if isinstance(clue, int)}
            named = all(find(str(number)) is not None for number in numbers)
            known = {n: find(str(n)) if named else n for n in numbers if named or 0 <= n < len(class_names)}
        return [next((known[clue] for clue in clues if known.get(clue) is not None), None) for clues in self.clues]

    def keyed(self) -> Self:
        """With a column of the images' content hashes, so that each file is hashed once and a change is noticed."""
        return self if KEY in self.dataset.column_names else self._with(KEY, image_keys(self.dataset))

    def digest(self) -> str:
        """A hash of the images' names and content."""
        files = sorted(zip(self.file_names, image_keys(self.dataset), strict=True))
        return xxhash.xxh3_128_hexdigest(repr(files).encode())

    def sample(self, limit: int | None, seed: int = 0) -> list[int]:
        """At most `limit` rows, chosen at random, in order."""
        return sorted(random.Random(seed).sample(range(len(self)), min(limit or len(self), len(self))))

    def select(self, rows: Sequence[int]) -> Self:
        return replace(self, dataset=self.dataset.select(rows), clues=[self.clues[row] for row in rows])

    def with_captions(self, captions: Sequence[str | None]) -> Self:
        return self._with("caption", captions)

    def with_caption_file(self, path: Path) -> Self:
        rows = read_captions(path)
        captions = join_by_path(rows, self.file_names, path, self.root)
        if not any(captions):
            found = f"it has {rows[0][0]!r}" if rows else "it has no captions"
            raise UserError(
                f"No caption in {path} matches an image: {found}, and the images are named like "
                f"{self.file_names[0]!r}. Give each caption its image's path."
            )
        return self.with_captions(captions)

    def _with(self, column: str, texts: Sequence[str | None]) -> Self:
        return replace(self, dataset=with_text_column(self.dataset, column, texts))


def _is_label(clue: str | int) -> bool:
    return clue not in ("", -1)


def with_text_column(dataset: datasets.Dataset, column: str, texts: Sequence[str | None]) -> datasets.Dataset:
    others = dataset.select_columns([name for name in dataset.column_names if name != column])
    return others.add_column(column, list(texts), feature=datasets.Value("string"))


def stored_images(dataset: datasets.Dataset) -> datasets.Dataset:
    return dataset.select_columns("image").cast_column("image", FEATURES["image"])


def image_keys(dataset: datasets.Dataset) -> list[str]:
    """A hash of each image's content. A file that cannot be read gets a key of its own."""
    if KEY in dataset.column_names:
        return dataset[KEY][:]
    return [digest(image) or f"unreadable-{row}" for row, image in enumerate(stored_images(dataset)["image"])]
