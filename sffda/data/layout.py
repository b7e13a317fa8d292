"""Which of an image's folders is its class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from sffda.errors import examples

type Folders = tuple[str, ...]

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}
_CONTAINERS = {"images", "imgs", "img", "jpegimages", "unlabeled", "unlabelled"}


@dataclass(frozen=True)
class Layout:
    """Each file's folders, from the level at which they can be classes.

    Attributes:
        class_names: The names at that level. There are none if the folders can be read in two ways.
        doubt: Those two ways.
    """

    folders: list[Folders]
    class_names: list[str]
    doubt: str = ""


def read_layout(file_names: Sequence[str]) -> Layout:
    @cache
    def parts(folder: str) -> Folders:
        return _without_containers(PurePosixPath(folder).parts)

    folders = [parts(name[: name.rfind("/") + 1]) for name in file_names]
    while tops := {path[0] for path in folders if path}:
        splits = {top for top in tops if top.lower() in _SPLITS}
        wraps = len(tops) == 1 and any(len(path) > 1 for path in folders)
        if not (wraps or splits == tops or len(splits) > 1):
            break
        if doubt := _doubt_about_splits(folders):
            return Layout(folders, [], doubt)
        # Beside `train/` and `test/`, a folder such as `to_predict/` is one more split.
        shorter = {path: path[1:] for path in set(folders)}
        folders = [shorter[path] for path in folders]

    nested = [path for path in folders if len(path) > 1]
    in_split = [path for path in nested if path[0].lower() in _SPLITS]
    if in_split or 2 * len(nested) > len(folders):
        outer, inner, *_ = (in_split or nested)[0]
        return Layout(folders, [], f"either {outer!r} or {inner!r} inside it could be a class")
    return Layout(folders, sorted({path[0] for path in folders if path}))


def _without_containers(path: Folders) -> Folders:
    """Nor does a folder count twice, as in `test/test/`, which unpacking makes."""
    parents = ("", *path)
    return tuple(
        part for part, parent in zip(path, parents, strict=False) if part.lower() not in _CONTAINERS | {parent}
    )


def _doubt_about_splits(folders: list[Folders]) -> str:
    """Splits hold the same classes. One that shares no subfolder with the fullest holds something else."""
    inside = defaultdict(set)
    for path in folders:
        if len(path) > 1:
            inside[path[0]].add(path[1])
    fullest = max(inside.values(), key=len, default=set())
    for split, names in inside.items():
        if len(fullest) > 1 and not names & fullest:
            return f"{split!r} holds {examples(sorted(names))}, and another split {examples(sorted(fullest))}"
    return ""
