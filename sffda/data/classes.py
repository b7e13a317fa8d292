"""Class names and their wordings."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sffda.data.class_files import read_class_file
from sffda.errors import UserError, examples
from sffda.models.prompts import DEFAULT_TEMPLATE, fill_templates, spoken

MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 20_000

ClassSpec = str | Path | Sequence[str] | Mapping[str, str | Sequence[str]]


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
    if isinstance(content, Mapping):
        pairs = [(str(name).strip(), _wordings(name, wording)) for name, wording in content.items()]
    elif isinstance(content, Sequence) and all(isinstance(name, str | int) for name in content):
        pairs = [(str(name).strip(), [spoken(str(name))]) for name in content if str(name).strip()]
    else:
        raise UserError(f"{spec} is not a set of classes. Give a list of names, or an object from label to wording.")
    _check(pairs)
    return Classes(dict(pairs))


def class_finder(class_names: Sequence[str]) -> Callable[[str], int | None]:
    """A function from any spelling of a class to its index. At a pinch, `back_pack` is "backpack"."""
    exact = {spoken(name): index for index, name in enumerate(class_names)}
    joined = {name.replace(" ", ""): index for name, index in exact.items()}
    return lambda word: exact.get(spoken(word), joined.get(spoken(word).replace(" ", "")))


def choose_classes(spec: ClassSpec | None, found: Sequence[str]) -> Classes:
    """The classes that the user gave, else those `found` in the data."""
    if spec is None and len(found) < 2:
        raise UserError("Found no class names. Give two or more with --classes a,b, or keep each class in a subfolder.")
    return read_classes(found if spec is None else spec)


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
    return isinstance(spec, Path) or "," not in spec or spec.lower().endswith((".txt", ".json", ".csv", ".tsv"))


def _wordings(name: object, wording: Any) -> list[str]:
    wordings = [wording] if isinstance(wording, str) else wording
    if (
        not wordings
        or not isinstance(wordings, list | tuple)
        or not all(isinstance(w, str) and w.strip() for w in wordings)
    ):
        raise UserError(f"The wording of class {name!r} is {wording!r}. Give text, or a list of texts.")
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
