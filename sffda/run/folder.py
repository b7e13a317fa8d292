"""The output folder: claimed before the work starts, and filled only when all of it is ready."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sffda.errors import CollapseError, UserError
from sffda.files import flush, write_text, writing
from sffda.manifest import MANIFEST, Manifest, digest, set_aside, unused_name

WORK = ".sffda"
FINISHED = "run.yaml"  # moved into place after the other results
NEW_CAPTIONS = "captions.jsonl"  # of a run with a captioner. They may have been paid for, so they count as the user's.
_LITTER = {WORK, MANIFEST, ".DS_Store", "Thumbs.db", "desktop.ini"}
# Where there is no manifest: the names of a command's earlier results, which a new one may not have.
_UNLISTED = {
    "adapt": r"report\.html|(blocks|kernels|modeling_dpc|prompts|publishing|resnet|stock|towers|viewing)\.py",
    "dataset": r"target-\d{5}\.parquet",
    "export": r"model\.(safetensors|onnx(\.data)?)|class_prompts\.json|tokenizer(_config)?\.json",
}


class OutputFolder:
    """Files are written to `staging`, so that a failed save leaves an earlier result whole.

    The run named `run` keeps in `unfinished` what it needs to continue.
    """

    def __init__(self, path: Path, command: str, run: str = "") -> None:
        self.path = path
        self.command = command
        self.unfinished = path / WORK / f"run-{run}"
        self.staging = path / WORK / "staging"

    def write(self, name: str, text: str) -> None:
        with writing(self.path / name):
            write_text(self.staging / name, text, name)

    def publish(self) -> None:
        """Put the staged files in place of the command's earlier result."""
        manifest = Manifest(self.path)
        for name in manifest.names(self.command):
            del manifest.entries[name]
        for file in self.staging.iterdir():
            file.chmod(self.staging.stat().st_mode & 0o666)  # safetensors would let only the owner read
            flush(file)
            if file.name != NEW_CAPTIONS:
                manifest.record(file, self.command)
        manifest.save(self.staging)
        self.staging.rename(self.path / WORK / f"ready-{self.command}")
        self.finish_publishing()

    def finish_publishing(self) -> None:
        """Move a complete result into place, including one that a killed run left half moved."""
        for ready in (self.path / WORK).glob("ready-*"):
            if (ready / MANIFEST).exists():
                self._make_room(ready, ready.name.removeprefix("ready-"))
            for file in sorted(ready.iterdir(), key=lambda file: (file.name == MANIFEST, file.name == FINISHED)):
                file.replace(self.path / file.name)
            ready.rmdir()

    def _make_room(self, ready: Path, command: str) -> None:
        """Clear away what `ready` replaces or outdates. What is not just as the command wrote it is kept."""
        old = Manifest(self.path)
        current = Manifest(ready).names(command)
        earlier = unused_name(self.path / "earlier")
        for path in sorted(self.path.iterdir()):
            new = ready / path.name
            unlisted = not old.names(command) and re.fullmatch(_UNLISTED.get(command, ""), path.name)
            was_result = path.name in old.names(command) or unlisted
            stale = was_result and path.name not in current
            if path.name == MANIFEST or not (stale or new.exists()):
                continue
            if old.owns(path, command):
                if stale:
                    path.unlink()
            elif stale or not path.is_file() or digest(path) != digest(new):
                beside = unused_name(path.with_name(f"{path.stem}-earlier"), path.suffix)
                set_aside(path, beside if path.name.startswith("to-") else earlier / path.name)


@contextmanager
def claim(path: Path, command: str, overwrite: bool, run: str = "") -> Iterator[OutputFolder]:
    """Hold the folder for one run of a command. Without `overwrite`, it has to be empty."""
    if path.exists() and not path.is_dir():
        raise UserError(f"The output {path} is a file. Name a folder.")
    folder = OutputFolder(path, command, run)
    created = not path.exists()
    try:
        (path / WORK).mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / WORK / "lock", timeout=0)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another run is writing to {path}. Choose another --output.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another --output.") from None
    try:
        folder.finish_publishing()
        continues = folder.unfinished.exists()  # It had leave to write here when it began.
        if not (overwrite or continues) and any(file.name not in _LITTER for file in path.iterdir()):
            holds = "a finished run" if (path / FINISHED).exists() else "other files"
            raise UserError(f"{path} holds {holds}. Choose another --output, or add --overwrite.")
        shutil.rmtree(folder.staging, ignore_errors=True)
        folder.staging.mkdir()
        yield folder
        for unfinished in (path / WORK).glob("run-*"):
            shutil.rmtree(unfinished)
    except UserError as error:
        if isinstance(error, CollapseError) or not any(folder.unfinished.glob("*.pt")):  # Nothing is worth continuing.
            shutil.rmtree(folder.unfinished, ignore_errors=True)
        raise
    finally:
        shutil.rmtree(folder.staging, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # Whatever is not empty stays.
            Path(lock.lock_file).unlink(missing_ok=True)
            (path / WORK).rmdir()
            if created:
                path.rmdir()
