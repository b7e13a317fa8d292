"""Finding a benchmark's domains, in a folder as it is downloaded or in a Hub dataset."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import datasets

from sffda.config.data import DataOptions
from sffda.data.captions import read_captions
from sffda.data.sources import load_target
from sffda.data.tables import from_dataset, open_table
from sffda.data.target import Target
from sffda.errors import UserError, examples
from sffda.hashing import fingerprint
from sffda.reproduction.grid import class_names, domain_names, facts
from sffda.reproduction.released import caption_sets, domain_captions, split_of, words

DOMAIN_COLUMN = "domain"
_LIST_ENDINGS = (".txt", "_list.txt", "_train.txt")


@dataclass(frozen=True)
class Domain:
    """A domain's images, with their captions.

    Attributes:
        options: The keywords of `load_target` that give these images.
        test_split: If only some images are scored, the caption of each by its file name. `target` may lack some.
    """

    name: str
    options: dict[str, Any]
    target: Target
    test_split: dict[str, str] = field(default_factory=dict)

    @property
    def uncaptioned(self) -> int:
        """How many of the scored images have no caption."""
        return 0 if self.test_split else sum(not caption for caption in self.target.captions)

    @cached_property
    def digest(self) -> str:
        return fingerprint([], self.listing())

    def listing(self) -> str:
        """JSON lines of each image's caption and, in a test split, of its label."""
        captions = dict(zip(self.target.file_names, self.target.captions, strict=True)) | self.test_split
        labels = {name: {"label": PurePosixPath(name).parent.name} for name in self.test_split}
        rows = ({"file_name": name, "caption": text} | labels.get(name, {}) for name, text in captions.items())
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)

    def options_with(self, listing: Path) -> dict[str, Any]:
        """The options that make a run read the saved `listing`."""
        return {"data": listing, "root": self.target.root} if self.test_split else {"captions": listing}


def find_domains(benchmark: str, names: Iterable[str], root: Path | str) -> dict[str, Domain]:
    """`root` is a folder, or the id of a Hub dataset."""
    if isinstance(root, Path):
        found = {name: _in_folder(benchmark, name, root) for name in names}
    else:
        table = open_table(root, DataOptions(split="all"))
        found = {name: _in_table(benchmark, name, root, table) for name in names}
    for domain in found.values():
        _refuse_other_classes(benchmark, domain)
    return found


def with_captions(benchmark: str, domain: Domain, folder: Path | None) -> Domain:
    """Those in `folder` or, without one, DATA's own."""
    if repeated := [name for name, count in Counter(domain.target.file_names).items() if count > 1]:
        raise UserError(
            f"Several images of {domain.name} are named {repeated[0]!r}, so their captions cannot be told apart. "
            "Give the benchmark's folder as --root."
        )
    if folder is not None:
        captions = domain_captions(benchmark, domain.name, folder, domain.target)
        return replace(domain, target=domain.target.with_captions(captions))
    if not any(domain.target.captions):
        raise UserError("This table needs a folder as --captions. Give one.")
    return domain


def with_test_split(benchmark: str, domain: Domain, folder: Path | None) -> Domain:
    """The test split is the images that the domain's `_test` captions describe."""
    root = domain.target.root
    if root is None:
        raise UserError(f"This table scores {benchmark}'s test splits, which needs its files. Give a folder as --root.")
    sets = caption_sets(benchmark, domain.name, folder) if folder else []
    rows = [row for files in sets for path in files if split_of(path) == "test" for row in read_captions(path)]
    if not rows:
        raise UserError(
            f"This table scores the test split of {domain.name}, and no file in --captions names its images. "
            f"Add blip3_captions_{domain.name}_test.json."
        )
    above_classes = PurePosixPath(domain.target.file_names[0]).parent.parent
    joined = dict(zip(domain.target.file_names, domain.target.captions, strict=True))
    test_split = {}
    for key, caption in rows:
        name = above_classes.joinpath(*PureWindowsPath(key).parts[-2:]).as_posix()
        test_split[name] = joined.get(name) or caption
    if missing := [name for name in test_split if not (root / name).is_file()]:
        raise UserError(f"{root} lacks {examples(missing)} of the test split of {domain.name}. Add them.")
    return replace(domain, test_split=test_split)


def _in_folder(benchmark: str, name: str, root: Path) -> Domain:
    """A list file comes before a folder, which may hold more."""
    entries = {_letters(path.name): path for path in root.iterdir()}
    tried = [f"{each}{ending}" for ending in (*_LIST_ENDINGS, "") for each in domain_names(benchmark, name)]
    data = next(filter(None, (entries.get(_letters(each)) for each in tried)), None)
    if data is None:
        raise UserError(f"{root} has no folder or list file for {name}. Add it, or choose others with --domain.")
    return Domain(name, {"data": data}, load_target(data))


def _in_table(benchmark: str, name: str, repo_id: str, table: datasets.Dataset) -> Domain:
    if DOMAIN_COLUMN not in table.column_names:
        raise UserError(
            f"{repo_id} has no column {DOMAIN_COLUMN!r}, only {examples(table.column_names, 8)}. "
            "Give a dataset that has one, or the benchmark's folder, as --root."
        )
    values = getattr(table.features[DOMAIN_COLUMN], "names", None) or table.unique(DOMAIN_COLUMN)
    spellings = {_letters(str(value)): value for value in values}
    value = next(filter(None, (spellings.get(_letters(each)) for each in domain_names(benchmark, name))), None)
    if value is None:
        raise UserError(f"{repo_id} has no domain {name}, only {examples(values, 8)}. Choose others with --domain.")
    conditions = [f"{DOMAIN_COLUMN}={value}"]
    target = from_dataset(table, DataOptions(filter=conditions))
    return Domain(name, {"data": repo_id, "split": "all", "filter": conditions}, target)


def _refuse_other_classes(benchmark: str, domain: Domain) -> None:
    """Leaving them out would not give the papers' images either: their lists also drop some of the kept classes'."""
    lists = facts("benchmarks")[benchmark].get("lists")
    if not lists:
        return
    names = class_names(benchmark)
    pairs = zip(domain.target.clues, domain.target.named_labels(names), strict=True)
    if others := sorted({clues[0] for clues, label in pairs if label is None and clues and isinstance(clues[0], str)}):
        raise UserError(
            f"{domain.options['data']} has classes that are not among the {len(names)} of {benchmark}: "
            f"{examples(others)}. Give --root a folder with the images and the lists {lists}."
        )


def _letters(text: str) -> str:
    return "".join(words(text))
