"""What an unfinished run keeps in its output folder, so that the same command can continue it."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from sffda import distributed
from sffda.data.target import Target, image_keys
from sffda.errors import examples
from sffda.files import write_atomically
from sffda.hashing import fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumeState:
    """`folder` belongs to one set of settings, so a run with others never sees it."""

    folder: Path

    def fix(self, target: Target) -> Target:
        """The target as it was when the run began, unless one of its files has changed or gone since."""
        rows, class_names = distributed.run_on_main_process(self._plan, target)
        return target if len(rows) == len(target) else replace(target.select(rows), class_names=class_names)

    def training_state(self, *inputs: object) -> Path:
        """The trainer's file. Its name holds a hash of `inputs`: all that decides training besides the settings."""
        path = self.folder / f"training-{fingerprint([], inputs)}.pt"
        if not path.exists() and any(self.folder.glob("training-*.pt")):
            log.warning("Starting afresh: training was begun on other captions, classes, images or weights.")
        return path

    def _plan(self, target: Target) -> tuple[list[int], list[str]]:
        """A run that does not train has not hashed its files. All that it keeps is in the cache, by content."""
        keys = image_keys(target.dataset) if target.is_keyed else [""] * len(target)
        # An unreadable file's key ends in its row.
        now = [(name, key.partition("-")[0]) for name, key in zip(target.file_names, keys, strict=True)]
        path = self.folder / "files.json"
        if path.exists():
            plan = json.loads(path.read_text(encoding="utf-8"))
            before = set(map(tuple, plan["files"]))
            if not (changed := sorted(name for name, _ in before.difference(now))):
                log.info("Continuing the unfinished run in this folder.")
                return [row for row, file in enumerate(now) if file in before], plan["class_names"]
            log.warning("Starting afresh: %s changed or went after the unfinished run began.", examples(changed))
        elif any(self.folder.parent.glob("*/files.json")):
            log.warning("Starting afresh: the unfinished run in this folder has other settings.")
        self.folder.mkdir(exist_ok=True)
        write_atomically(path, json.dumps({"files": now, "class_names": target.class_names}))
        return list(range(len(target))), target.class_names
