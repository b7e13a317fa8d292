"""One review of one run: what the page's buttons do."""

import threading
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sffda.data.classes import read_classes
from sffda.data.labels import label_finder
from sffda.data.prompts import spoken
from sffda.data.sources import Data, is_on_disk
from sffda.errors import UserError
from sffda.evaluation.measured import check_sample
from sffda.files import locked
from sffda.manifest import unused_name
from sffda.reviewing.learner import Answers, Learner
from sffda.reviewing.notebook import Notebook, Notes
from sffda.reviewing.views import Json, View
from sffda.run.adapt import run
from sffda.run.reopening import Reopened, reopen

_STALE = "That class or image is not in this run. Load the page again."


@contextmanager
def open_session(folder: Path, labels: Path, data: Data | None, device: str | None) -> Iterator[Session]:
    if labels.suffix.lower() != ".csv" or labels.is_dir():
        raise UserError(f"Labels are kept as CSV, and {labels} is no such file. End its name with .csv.")
    with locked(labels):
        yield Session(folder, reopen(folder, data, device), labels, None if data is None or is_on_disk(data) else data)


class Session:
    """Its methods may be called from several threads. Labelling never waits for learning or saving."""

    def __init__(self, folder: Path, opened: Reopened, labels: Path, in_memory: Data | None = None) -> None:
        self.folder = folder
        self.opened = opened
        self.in_memory = in_memory
        self.target = opened.target
        model = opened.job.model
        start = Notes(dict(zip(model.class_names, model.config.class_prompts, strict=True)), {})
        learned = {row: start.names[label] for row, label in opened.labels.items() if row < len(self.target)}
        self.notebook = Notebook(labels, self.target, replace(start, labels=learned))
        self.learner = Learner(opened)
        unseen = [row for row in range(len(self.target)) if row not in learned]
        self.check_rows = check_sample(unseen, opened.job.settings.training.seed)
        self.writing = threading.Lock()
        self.learning = threading.Lock()
        self.last_two: tuple[Answers, Answers | None] = self.learner.answer(self.notebook.notes), None

    def label(self, rows: list[int], name: str, check: bool = False) -> None:
        with self.writing:
            notes = self.notebook.notes
            if name not in notes.positions or not all(0 <= row < len(self.target) for row in rows):
                raise UserError(_STALE)
            if check:
                self.notebook.change(replace(notes, checks=notes.checks | dict.fromkeys(rows, name)))
            else:
                self.notebook.change(replace(notes, labels=notes.labels | dict.fromkeys(rows, name)))

    def undo(self) -> None:
        with self.writing:
            self.notebook.undo()

    def set_class(self, name: str, prompt: str, is_new: bool) -> None:
        """Add a class, or reword one."""
        name = unicodedata.normalize("NFC", name.strip())  # as the label file is read
        with self.learning, self.writing:
            notes = self.notebook.notes
            if not is_new and name not in notes.prompts:
                raise UserError(_STALE)
            if is_new and (not spoken(name) or label_finder(list(notes.prompts))(name) is not None):
                raise UserError(f"A new class cannot be named {name!r}. Choose another name.")
            if any(unicodedata.category(character) in ("Cc", "Cs") for character in name * is_new + prompt):
                raise UserError("That text holds a control character. Remove it.")
            prompts = read_classes(notes.prompts | {name: [prompt]}).wordings
            self.learner.prototypes(prompts)  # It refuses two classes that the backbone reads alike.
            self.notebook.change(replace(notes, prompts=prompts))

    def learn(self, skipped: Collection[int] = ()) -> None:
        """The `skipped` images are not suggested again."""
        with self.learning:
            self.last_two = self.learner.answer(self.notebook.notes, skipped), self.last_two[0]

    def save(self) -> Path:
        """Adapt again with the notes, into a new folder beside the run."""
        with self.learning:
            with self.writing:
                self.notebook.flush()
                notes = self.notebook.notes
            settings = self.opened.job.settings
            output = unused_name(self.folder.with_name(f"{self.folder.name}-reviewed"))
            changes = {
                "classes": notes.prompts,
                "output": output,
                "labels": [self.notebook.path] if notes.labels else None,
            }
            if len(notes.prompts) != self.learner.original_classes:
                changes["class_prior"] = None
            run(replace(settings, run=settings.run.model_copy(update=changes)), self.in_memory)
        return output

    def view(self) -> View:
        return View(self.target.file_names, self.notebook.notes, *self.last_two)

    def state(self) -> Json:
        view = self.view()
        unchecked = [row for row in self.check_rows if not view.notes.has(row)]
        return view.summary() | {
            "run": self.folder.name,
            "file": self.notebook.path.name,
            "checks": [{"id": row, "file_name": self.target.file_names[row]} for row in unchecked],
            "can_undo": bool(self.notebook.history),
        }

    def cluster(self, name: str, row: int | None) -> list[int]:
        """The images of the class that are in the same cluster as `row`, or all of them."""
        rows = self.view().members(name)
        return (rows if row is None else rows[self.learner.clusters[rows] == self.learner.clusters[row]]).tolist()

    def measured(self) -> str | None:
        return self.view().measured([row["zero_shot"] for row in self.opened.predictions])
