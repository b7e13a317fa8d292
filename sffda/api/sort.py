"""`sffda.sort`: copies of a run's images, in a folder for each class."""

import io
import re
import shutil
from collections import Counter
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from sffda.data.images import EXTENSIONS, open_image
from sffda.data.sources import Data
from sffda.data.storage import content
from sffda.errors import UserError
from sffda.files import writing
from sffda.progress import progress_bar
from sffda.run.saved import predicted_images

UNSURE = "_unsure"
MAX_NAME_BYTES = 200
_FORBIDDEN = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.IGNORECASE)


def sort(run: str | Path, data: Data | None = None, *, output: str | Path, min_score: float = 0) -> dict[str, int]:
    """Copy each image into its class's folder in `output`, and return each folder's count.

    Those that score under `min_score` go into the same folders inside `_unsure`. `data` finds moved images.
    """
    folder = Path(output).expanduser().absolute()
    if not 0 <= min_score <= 1:
        raise UserError(f"No score is {min_score}. Give a --min-score from 0 to 1, such as 0.9.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and nothing in it is replaced. Choose another --output.")
    target, predictions = predicted_images(Path(run).expanduser(), data)
    if target.root and folder.resolve().is_relative_to(target.root.resolve()):
        raise UserError(f"{folder} lies among the images, where a later run would read the copies. Choose another.")

    classes = _Names([UNSURE])
    class_folders = {label: classes.unused(label) for label in sorted({row["label"] for row in predictions})}
    files: dict[PurePosixPath, _Names] = {}
    counts: Counter[str] = Counter()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as temporary,
        writing(folder),
        progress_bar("Copying", len(target), "image") as bar,
    ):
        for image, row in zip(target.dataset["image"], predictions, strict=True):
            place = PurePosixPath(UNSURE * (row["score"] < min_score), class_folders[row["label"]])
            stem, suffix, stored = _as_file(row["file_name"], content(image))
            name = files.setdefault(place, _Names([])).unused(stem, suffix)
            copy = Path(temporary, "sorted", place, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(stored)
            if target.root:
                shutil.copystat(image["path"], copy)
            counts[str(place)] += 1
            bar.update()
        Path(temporary, "sorted").replace(folder)
    return dict(sorted(counts.items()))


def _as_file(file_name: str, stored: bytes) -> tuple[str, str, bytes]:
    """A stem, a suffix and the content. A row of a dataset has no suffix, so it takes that of its format."""
    path = PurePosixPath(file_name)
    if path.suffix.lower() in EXTENSIONS:
        return path.stem, path.suffix, stored
    image = open_image(stored)
    if image.format != "PPM":  # as images in memory are held, which few viewers open
        return path.name, f".{str(image.format).lower()}", stored
    png = io.BytesIO()
    image.save(png, "PNG")
    return path.name, ".png", png.getvalue()


class _Names:
    """Names for one folder: valid on every system, and distinct even where case does not count."""

    def __init__(self, taken: list[str]) -> None:
        self.taken = set(taken)
        self.repeats: Counter[str] = Counter()

    def unused(self, text: str, suffix: str = "") -> str:
        stem = _FORBIDDEN.sub("_", text.encode()[:MAX_NAME_BYTES].decode(errors="ignore")) or "_"
        name = stem + suffix
        while name.casefold() in self.taken:
            self.repeats[stem] += 1
            name = f"{stem}-{self.repeats[stem] + 1}{suffix}"
        self.taken.add(name.casefold())
        return name
