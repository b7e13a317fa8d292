"""YAML files of options: the user's, and the papers' settings in `papers/`."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from sffda.errors import UserError, suggestion
from sffda.files import parse_yaml, read_text

FOLDER = Path(__file__).with_name("papers")


@cache
def packaged() -> tuple[str, ...]:
    return tuple(sorted(path.relative_to(FOLDER).with_suffix("").as_posix() for path in FOLDER.glob("*/*.yaml")))


def read_config(name: str | Path, within: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The options of a file, of the `asked` part of a run.yaml, or of a packaged config, over those it `extends`."""
    path = _find(name, within[-1].parent if within else Path())
    if path.resolve() in within:
        raise UserError(f"{path} extends itself. Remove the loop.")
    values = parse_yaml(read_text(path), path)
    values = values.get("asked", values) if isinstance(values, dict) else values
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no options. Write one `name: value` on each line.")
    options = {re.sub(r"[\s-]+", "_", str(key).strip().lower()): value for key, value in values.items()}
    if len(options) < len(values):
        raise UserError(f"{path} gives one option in two spellings. Keep one.")
    parents = options.pop("extends", None) or []
    inherited: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise UserError(f"{path}: `extends` takes the name of a config, or a list of names. Correct it.")
        inherited |= read_config(parent, (*within, path.resolve()))
    return inherited | {key: value for key, value in options.items() if value is not None}


def _find(name: str | Path, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml"):
        return path
    if name not in (known := packaged()):
        fix = suggestion(str(name), known, "Give a YAML file, or a packaged name such as office-31/dslr-vitb16.")
        raise UserError(f"There is no config {str(name)!r}. {fix}")
    return FOLDER / f"{name}.yaml"
