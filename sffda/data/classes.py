"""Class names and their wordings."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sffda.data.class_files import read_class_file
from sffda.data.prompts import DEFAULT_TEMPLATE, fill_templates, spoken
from sffda.errors import UserError, examples

MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 20_000
_SUFFIXES = (".txt", ".json", ".csv", ".tsv", ".yaml", ".yml")

# `0:circle`, `001.Albatross`, `1. cat`, `n01440764 tench`
_NUMBERED = re.compile(r"(?P<id>n\d{8}|\d{1,9})(?:(?P<mark> ?[:)] ?|\. |\.(?!\d))|[ _-]+)(?P<name>\S.*)")
_ID = re.compile(r"[a-z]{1,2}\d{5,}|(class|label|category|id) ?\d+")

type ClassSpec = str | Path | Sequence[str] | Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class Classes:
    """Each class's label, in the user's spelling, and the wordings that stand for it in a prompt."""

    wordings: dict[str, list[str]]

    @property
    def names(self) -> list[str]:
        return list(self.wordings)

    def prompts(self, template: str | Sequence[str] | None = None) -> list[list[str]]:
        templates = [template] if isinstance(template, str) else template or [DEFAULT_TEMPLATE]
        for template in templates:
            if "{}" not in template:
                raise UserError(f"The template {template!r} has no place for the class name. Put {{}} in it.")
        return [fill_templates(wordings, templates) for wordings in self.wordings.values()]


def read_classes(spec: ClassSpec) -> Classes:
    """Classes from `a,b,c`, a list, a mapping from label to wording, or a file of one of these."""
    content: Any = spec
    if isinstance(spec, str | Path):
        content = read_class_file(Path(spec).expanduser(), MAX_CLASSES) if _names_a_file(spec) else str(spec).split(",")
    if isinstance(content, Sized) and len(content) > MAX_CLASSES:
        raise UserError(f"Found {len(content):,} class names. Give at most {MAX_CLASSES:,}.")
    if isinstance(content, Mapping) and content and all(re.fullmatch("[0-9]{1,9}", str(v)) for v in content.values()):
        content = sorted(content, key=lambda name: int(content[name]))  # a label2id
    if isinstance(content, Mapping):
        pairs = [(str(name).strip(), _wordings(name, wording)) for name, wording in content.items()]
    elif isinstance(content, Sequence) and all(isinstance(name, str | int) for name in content):
        names = _plain_names([str(name).strip() for name in content if str(name).strip()])
        pairs = [(name, [spoken(name)]) for name in names]
    else:
        where = spec if isinstance(spec, str | Path) else "That"
        raise UserError(f"{where} is not a set of classes. Give a list of names, or an object from label to wording.")
    _check(pairs)
    return Classes(dict(pairs))


def _plain_names(names: list[str]) -> list[str]:
    """Without the bullets or numbers of a list, and in the order of those. "20 km" and "30 km" keep theirs."""
    if all(re.match("[-*•] ", name) for name in names):
        names = [name[2:].strip() for name in names]
    if names and all(_ID.fullmatch(spoken(name)) for name in names):
        raise UserError(
            f"The classes {examples(names)} are ids, not words. Give --classes a JSON object from each id to its name."
        )
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len({spoken(match["name"]) for match in matches}) < len(names):
        return names
    matches.sort(key=lambda match: int(match["id"].lstrip("n")))
    numbers = [int(match["id"].lstrip("n")) for match in matches]
    counted = numbers in (list(range(len(names))), list(range(1, len(names) + 1)))
    marked = all(match["mark"] for match in matches) or any(re.match(r"n|0\d", match["id"]) for match in matches)
    return [match["name"] for match in matches] if counted or marked else names


def are_numbered_alike(names: Sequence[str]) -> bool:
    """Whether they differ only in their numbers, as `0`, `1` or `batch1`, `batch2` do."""
    rests = {spoken(re.sub(r"\d", "", name)).strip(" .-") for name in names}
    return len(rests) == 1 and " " not in rests.pop()


def class_finder(class_names: Sequence[str]) -> Callable[[str], int | None]:
    """A function from any spelling of a class to its index. At a pinch, `003.back_pack` is "backpack"."""
    exact = {spoken(name): index for index, name in enumerate(class_names)}
    joined = {name.replace(" ", ""): index for name, index in exact.items()}

    def find(word: str) -> int | None:
        index = exact.get(spoken(word), joined.get(spoken(word).replace(" ", "")))
        numbered = _NUMBERED.fullmatch(word)
        return exact.get(spoken(numbered["name"])) if index is None and numbered else index

    return find


def match_classes(class_names: Sequence[str], source_names: Sequence[str]) -> list[int]:
    """For each class, its position among a source model's. The two sets must be the same, in any spelling."""
    find = class_finder(source_names)
    found = {name: index for name in class_names if (index := find(name)) is not None}
    lacking = [name for name in class_names if name not in found]
    extra = [name for index, name in enumerate(source_names) if index not in found.values()]
    if lacking or extra or len(class_names) != len(source_names):
        sides = {"lacks": lacking, "also has": extra}
        difference = ", and ".join(f"{verb} {examples(names)}" for verb, names in sides.items() if names)
        raise UserError(f"The source model {difference or 'has fewer classes'}. Give its classes with --classes.")
    return list(found.values())


def _names_a_file(spec: str | Path) -> bool:
    """One name is never a class list, so text without a comma is a path."""
    return isinstance(spec, Path) or "," not in spec or Path(spec).suffix.lower() in _SUFFIXES


def _wordings(name: object, wording: Any) -> list[str]:
    wordings = [wording] if isinstance(wording, str) else wording
    if (
        not wordings
        or not isinstance(wordings, list | tuple)
        or not all(isinstance(w, str) and w.strip() for w in wordings)
    ):
        raise UserError(f"The wording of class {name!r} is {reprlib.repr(wording)}. Give text, or a list of texts.")
    return [" ".join(text.split()) for text in wordings]


def _check(pairs: list[tuple[str, list[str]]]) -> None:
    if len(pairs) < 2:
        raise UserError(f"Found {len(pairs)} class names. Give two or more with --classes.")
    owners: dict[object, str] = {}
    for name, wordings in pairs:
        if max(map(len, [name, *wordings])) > MAX_NAME_LENGTH:
            raise UserError(f"The class {name[:40]!r} has more than {MAX_NAME_LENGTH:,} characters. Shorten it.")
        for identity in (spoken(name), frozenset(map(spoken, wordings))):
            if identity in owners:
                raise UserError(f"Classes {owners[identity]!r} and {name!r} read the same. Remove or reword one.")
            owners[identity] = name
