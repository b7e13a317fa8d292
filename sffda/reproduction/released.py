"""Choosing a domain's captions among files such as the released ones, where all benchmarks share one folder."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from sffda.data.captions import read_captions
from sffda.data.classes import class_finder
from sffda.data.joining import SPLIT_SUFFIX, join_captions
from sffda.data.storage import own_name
from sffda.data.target import Target, stored_images
from sffda.errors import UserError
from sffda.reproduction.grid import class_names, domain_names

type CaptionSet = tuple[Path, ...]  # the files of one captioner, whose names differ only in their split

_SUFFIXES = (".json", ".jsonl", ".csv")


def words(text: str) -> list[str]:
    return re.findall("[a-z0-9]+", text.lower())


def split_of(path: Path) -> str | None:
    """Such as "test", for `blip3_captions_real_test.json`."""
    found = SPLIT_SUFFIX.search(path.stem)
    return found[1].lower() if found else None


def caption_sets(benchmark: str, domain: str, folder: Path) -> list[CaptionSet]:
    """The files whose name holds the domain's. Some may be of another benchmark's domain of that name."""
    wanted = [f" {' '.join(words(name))} " for name in domain_names(benchmark, domain)]
    sets = defaultdict(list)
    for path in sorted(folder.iterdir()):
        stem = f" {' '.join(words(path.stem))} "
        if path.suffix.lower() in _SUFFIXES and any(name in stem for name in wanted):
            sets[SPLIT_SUFFIX.sub("", path.stem), path.suffix].append(path)
    return list(map(tuple, sets.values()))


def domain_captions(benchmark: str, domain: str, folder: Path, target: Target) -> list[str | None]:
    """Each image's caption, from the set of files that describes the most images."""
    sets = caption_sets(benchmark, domain, folder)
    if not sets:
        raise UserError(f"No file in {folder} is named after {domain}. Add one, or choose others with --domain.")
    names = target.file_names
    joined = {files: _joined(files, names, target.root) for files in sets}
    if target.root is None and not any(map(any, joined.values())):
        names = _original_names(target, class_names(benchmark)) or names
        joined = {files: _joined(files, names, None) for files in sets}
    if not any(map(any, joined.values())):
        keys = [f"{files[0].name} has {key!r}" for files in sets for key, _ in read_captions(files[0])[:1]]
        raise UserError(
            f"No caption in {folder} is of an image of {domain}: {'; '.join(keys) or 'its files are empty'}, and the "
            f"images are named like {names[0]!r}. Give captions whose paths end in the images' class and file name."
        )
    return joined[_fullest({files: sum(map(bool, captions)) for files, captions in joined.items()}, domain)]


def labelled_captions(benchmark: str, domain: str, folder: Path) -> tuple[list[str], list[int | None]]:
    """A domain's captions without its images, and the class that the folder in each one's path names."""
    find = class_finder(class_names(benchmark))
    found = {}
    for files in caption_sets(benchmark, domain, folder):
        rows = [row for path in files for row in read_captions(path)]
        labels = [find(PureWindowsPath(key).parent.name) for key, _ in rows]
        if 2 * labels.count(None) < len(labels):  # Benchmarks share a few classes, such as "bus" and "fork".
            found[files] = [caption for _, caption in rows], labels
    if not found:
        raise UserError(
            f"No file in {folder} is named after {' or '.join(domain_names(benchmark, domain))} and has the classes "
            f"of {benchmark} in its paths. Add one, or choose others with --domain."
        )
    return found[_fullest({files: len(captions) for files, (captions, _) in found.items()}, domain)]


def _joined(files: CaptionSet, file_names: Sequence[str], root: Path | None) -> list[str | None]:
    by_file = [join_captions(read_captions(path), file_names, path, root) for path in files]
    return [next(filter(None, captions), None) for captions in zip(*by_file, strict=True)]


def _original_names(target: Target, classes: list[str]) -> list[str] | None:
    """`class/file` for the rows of a dataset. The Hub keeps an image's file name at most, and not its folders."""
    paths = list(map(own_name, stored_images(target.dataset)["image"]))
    if not all(paths):
        return None
    folders = ["unlabelled" if label is None else classes[label] for label in target.labels(classes)]
    return [f"{folder}/{PurePosixPath(path).name}" for folder, path in zip(folders, paths, strict=True)]


def _fullest(counts: Mapping[CaptionSet, int], domain: str) -> CaptionSet:
    best = [files for files, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        raise UserError(f"{best[0][0]} and {best[1][0]} both describe {domain}. Keep one in that folder.")
    return best[0]
