"""Matching the rows of a file to images, by the longest shared end of their paths."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from sffda.data.prompts import spoken
from sffda.errors import UserError, examples

log = logging.getLogger(__name__)

type Parts = tuple[str, ...]
EXACT = float("inf")
SPLIT_SUFFIX = re.compile(r"[ _.-](train|test|val)$", re.IGNORECASE)  # as in `clipart_train`


def join_by_path(
    rows: Iterable[tuple[str, str]], file_names: Sequence[str], source: Path, root: Path | None = None
) -> list[str | None]:
    """For each file name, the value of the row whose path names it, if any.

    A row may hold a Windows path, or another machine's absolute path. Rows for images that are not here are
    ignored. `root` is the folder that `file_names` are relative to; its name tells `dslr/mug/1.jpg` from
    `amazon/mug/1.jpg`.
    """
    joined: list[str | None] = [None] * len(file_names)
    for image, matches in _match(rows, file_names, source, root).items():
        paths = {value: path for path, value in matches}
        if len(paths) > 1:
            raise UserError(
                f"In {source}, {examples(paths.values())} all name {file_names[image]!r} and differ. Keep one."
            )
        joined[image] = next(iter(paths))
    return joined


def join_captions(
    rows: Sequence[tuple[str, str]], file_names: Sequence[str], source: Path, root: Path | None = None
) -> list[str | None]:
    """As `join_by_path` or, if that matches nothing, by class folder and file name.

    Copies of a benchmark differ in the folders above its classes: `dslr/images/mug/1.jpg` is `dslr/mug/1.jpg`.
    """
    joined = join_by_path(rows, file_names, source, root)
    if any(joined):
        return joined
    captions = dict(rows)
    paths: dict[int, str] = {}
    images: dict[str, int] = {}
    for path, image in _pairs_by_class_and_file(captions, file_names, source, root):
        if (other_image := images.setdefault(path, image)) != image:
            raise UserError(
                f"In {source}, {path!r} could be {examples([file_names[other_image], file_names[image]])}, which "
                "have the same class folder and file name. Write its path relative to the images' folder."
            )
        if captions[other_path := paths.setdefault(image, path)] != captions[path]:
            raise UserError(
                f"In {source}, {examples([other_path, path])} both have the class folder and file name of "
                f"{file_names[image]!r}, and differ. Keep one."
            )
        joined[image] = captions[path]
    return joined


def unmatched_paths(paths: Sequence[str], file_names: Sequence[str], source: Path, root: Path | None) -> list[str]:
    """The paths that `join_by_path` ignores."""
    matches = _match(((path, "") for path in paths), file_names, source, root)
    used = {path for rows in matches.values() for path, _ in rows}
    return [path for path in paths if path not in used]


def _match(
    rows: Iterable[tuple[str, str]], file_names: Sequence[str], source: Path, root: Path | None
) -> dict[int, list[tuple[str, str]]]:
    """For each image that has any, the rows that name it best."""
    above = _parts(root.as_posix()) if root else ()
    names = [_parts(name) for name in file_names]
    endings: dict[Parts, list[int]] = defaultdict(list)
    exact: dict[Parts, list[int]] = defaultdict(list)
    for image, name in enumerate(names):
        exact[name].append(image)
        for length in range(1, len(above + name) + 1):
            endings[(above + name)[-length:]].append(image)

    # An image's offers are ranked by how much of its path they share, and an exact name beats them all.
    offers: dict[int, dict[float, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for path, value in rows:
        parts = _parts(path)
        if parts in exact:
            # Two files may differ only by a space or by the form of an accent, which the rows do not keep.
            if len(twins := {file_names[image] for image in exact[parts]}) > 1:
                raise UserError(f"In {source}, {path!r} could be {examples(sorted(twins))}. Rename one of those files.")
            for image in exact[parts]:
                offers[image][EXACT].append((path, value))
            continue
        shared = next((length for length in range(len(parts), 0, -1) if parts[-length:] in endings), 0)
        # `mug/1.jpg` is not `pen/1.jpg`: one of the two paths must be matched whole.
        images = [image for image in endings.get(parts[-shared:], []) if shared >= min(len(parts), len(names[image]))]
        if len(images) > 1:
            matches = examples(file_names[image] for image in images)
            raise UserError(f"In {source}, {path!r} could be {matches}. Write its path relative to the images' folder.")
        if images:
            offers[images[0]][shared].append((path, value))

    # Where some paths go on to match the folders above the images, those that do not are another set's.
    in_root = any(len(names[image]) < rank < EXACT for image, ranked in offers.items() for rank in ranked)
    return {
        image: ranked[max(ranked)]
        for image, ranked in offers.items()
        if not (in_root and max(ranked) == len(names[image]))
    }


def _pairs_by_class_and_file(
    paths: Iterable[str], file_names: Sequence[str], source: Path, root: Path | None
) -> list[tuple[str, int]]:
    """Each path with each image that it could be. Pairs that also share the domain's folder rule out the rest."""
    above = _parts(root.as_posix()) if root else ()
    images = defaultdict(list)
    for image, name in enumerate(file_names):
        images[_parts(name)[-2:]].append(image)
    pairs = [(path, image) for path in paths for image in images.get(_parts(path)[-2:], [])]

    def share_a_domain(path: str, image: int) -> bool:
        folders = (above + _parts(file_names[image]))[:-2]
        return not _domains(folders).isdisjoint(_domains(_parts(path)[-3:-2]))

    sharing = [pair for pair in pairs if share_a_domain(*pair)]
    if pairs and not sharing:  # The domains of a benchmark often number their files alike.
        path, image = pairs[0]
        log.warning("%s is joined by class folder and file name alone: %r is %r.", source, path, file_names[image])
    return sharing or pairs


def _domains(folders: Parts) -> set[str]:
    return {spoken(SPLIT_SUFFIX.sub("", folder)) for folder in folders}


def _parts(path: str) -> Parts:
    parts = unicodedata.normalize("NFC", path).strip().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))
