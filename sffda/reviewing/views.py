"""What the page shows, as JSON. No answer grows with the number of images, except a selection's list of rows."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sffda.evaluation.measured import in_words, measure
from sffda.reviewing.learner import Answers
from sffda.reviewing.notebook import Notes

SHOWN_CHANGES = 30
LIKELY_CLASSES = 9  # one for each digit key
NO_CLASS = -1

type Json = dict[str, Any]


@dataclass(frozen=True)
class View:
    """One moment of a review. The `notes` may be newer than the `answers`, and then they win.

    Attributes:
        previous: The answers before the last learning, if there has been any.
    """

    file_names: list[str]
    notes: Notes
    answers: Answers
    previous: Answers | None

    @cached_property
    def classes(self) -> Tensor:
        """Each image's position among the names of the notes."""
        positions = self.notes.positions
        given = torch.tensor([positions[name] for name in self.notes.labels.values()], dtype=torch.long)
        return self._renumbered(self.answers).index_put((self._labelled,), given)

    def summary(self) -> Json:
        notes = self.notes
        counts = self.classes[self.classes != NO_CLASS].bincount(minlength=len(notes.names)).tolist()
        suspects = [row for row in self.answers.solution.suspects if row in notes.labels]
        suggestions = [row for row in self.answers.suggestions if not notes.has(row)]
        return {
            "images": len(self.file_names),
            "labelled": len(notes.labels),
            "checked": len(self._truth),
            "estimate": asdict(self.answers.solution.estimated_accuracy),
            "none": notes.names[-1],
            "classes": [
                {"name": name, "prompt": notes.prompts.get(name, [None])[0], "count": counts[position]}
                for name, position in notes.positions.items()
            ],
            "suggestions": list(map(self._card, suggestions)),
            "suspects": list(map(self._card, suspects[:SHOWN_CHANGES])),
            "changes": self.previous and self._changes(self.previous),
        }

    def members(self, name: str) -> Tensor:
        return (self.classes == self.notes.positions.get(name, len(self.notes.names))).nonzero().flatten()

    def gallery(self, name: str, points: Tensor, typical_first: bool, part: slice) -> Json:
        """An image is typical of its class if its point lies near the class's mean."""
        rows = self.members(name)
        points = points[rows]
        ordered = rows[(points @ points.sum(dim=0)).argsort(descending=typical_first, stable=True)]
        return {"total": len(rows), "images": list(map(self._card, ordered[part].tolist()))}

    def measured(self, zero_shot: list[str]) -> str | None:
        """The accuracy on the images without a label, by the check sample."""
        if not self._truth:
            return None
        classes = enumerate(self.answers.classes.tolist())
        ours = {row: self.answers.names[label] for row, label in classes if row not in self.notes.labels}
        scores = dict(enumerate(self.answers.probs.amax(dim=1).tolist()))
        return in_words(measure(ours, scores, dict(enumerate(zero_shot)), self._truth))

    @cached_property
    def _labelled(self) -> Tensor:
        return torch.tensor(list(self.notes.labels), dtype=torch.long)

    @cached_property
    def _truth(self) -> dict[int, str]:
        return {row: name for row, name in self.notes.checks.items() if row not in self.notes.labels}

    def _renumbered(self, answers: Answers) -> Tensor:
        return torch.tensor([self.notes.positions.get(name, NO_CLASS) for name in answers.names])[answers.classes]

    def _card(self, row: int) -> Json:
        answers = self.answers
        likely = answers.probs[row, :-1].argsort(descending=True, stable=True)[:LIKELY_CLASSES]
        return {
            "id": row,
            "file_name": self.file_names[row],
            "answer": answers.names[answers.classes[row]],
            "score": float(answers.probs[row].max()),
            "label": self.notes.labels.get(row),
            "likely": [answers.names[label] for label in likely.tolist()],
        }

    def _changes(self, before: Answers) -> Json:
        """The images without a label that the last learning moved."""
        has_moved = self._renumbered(before) != self._renumbered(self.answers)
        moved = has_moved.index_fill(0, self._labelled, False).nonzero().flatten()
        shown = moved[:SHOWN_CHANGES].tolist()
        cards = [self._card(row) | {"before": before.names[before.classes[row]]} for row in shown]
        return {"count": len(moved), "images": cards}
