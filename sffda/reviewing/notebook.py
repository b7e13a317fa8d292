"""What a reviewer has said: labels, check labels and classes. Each change is on the disk before it counts."""

import json
from collections import deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sffda.data.classes import class_finder, read_classes
from sffda.data.labels import CHECK_SAMPLE, DRAWN_FROM, OTHER, SUGGESTED, by_row, join_labels, read_label_rows
from sffda.data.prompts import UNKNOWN
from sffda.data.target import Target
from sffda.files import format_csv
from sffda.manifest import write_result

UNDO_STEPS = 100

type Prompts = dict[str, list[str]]  # by class name


@dataclass(frozen=True)
class Notes:
    """Labels are among the `names`, by row. The `checks` measure, and are never learned from."""

    prompts: Prompts
    labels: dict[int, str]
    checks: dict[int, str] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        """Those of the classes, and then the label for an image of none, which must not read as a class."""
        return [*self.prompts, OTHER if class_finder(list(self.prompts))(OTHER) is None else UNKNOWN]

    @cached_property
    def positions(self) -> dict[str, int]:
        positions: dict[str, int] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name, position)
        return positions

    def has(self, row: int) -> bool:
        return row in self.labels or row in self.checks


class Notebook:
    """The present `notes`, with undo. Labels go to the CSV `path`, and changed classes to a JSON file beside it."""

    def __init__(self, path: Path, target: Target, start: Notes) -> None:
        self.path = path
        self.classes_path = path.with_name(f"{path.stem}-classes.json")
        self.target = target
        self.history: deque[Notes] = deque(maxlen=UNDO_STEPS)
        prompts = start.prompts | (read_classes(self.classes_path).wordings if self.classes_path.exists() else {})
        self.notes = replace(start, prompts=prompts)
        if path.exists():
            self.notes = Notes(prompts, start.labels | self._read(checks=False), self._read(checks=True))

    def change(self, notes: Notes) -> None:
        before = self.notes
        self._write(notes)
        self.history.append(before)

    def undo(self) -> None:
        if self.history:
            self._write(self.history[-1])
            self.history.pop()

    def flush(self) -> None:
        """Write the labels even if none has been given here, since the run's own belong in the file too."""
        self._write(self.notes)

    def _read(self, checks: bool) -> dict[int, str]:
        rows = [(name, label) for name, label, mark in read_label_rows(self.path) if (mark == CHECK_SAMPLE) == checks]
        names = list(self.notes.prompts)
        labels = by_row(join_labels(rows, self.path, self.target, names)[0]) if rows else {}
        return {row: self.notes.names[label] for row, label in labels.items()}

    def _write(self, notes: Notes) -> None:
        if notes.prompts != self.notes.prompts:
            write_result(self.classes_path, json.dumps(notes.prompts, indent=2, ensure_ascii=False) + "\n", "review")
        header = "file_name", "label", DRAWN_FROM
        rows = [
            dict(zip(header, (self.target.file_names[row], label, mark), strict=True))
            for mark, labels in ((SUGGESTED, notes.labels), (CHECK_SAMPLE, notes.checks))
            for row, label in labels.items()
        ]
        write_result(self.path, format_csv(rows, header), "review")
        self.notes = notes
