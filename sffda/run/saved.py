"""Finding the images of a run, new or saved."""

from pathlib import Path
from typing import Any

import yaml

from sffda.config.data import IN_MEMORY
from sffda.config.settings import RunOptions, saved_options
from sffda.data import demo
from sffda.data.joining import join_by_path
from sffda.data.sources import Data, load_target
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.files import parse_yaml, read_csv, read_json, read_text
from sffda.run.folder import NEW_CAPTIONS

_COLUMNS = ("file_name", "label", "score", "head", "runner_up", "zero_shot")


def target_of(options: RunOptions, data: Data | None = None, one_pass: bool = False) -> Target:
    """`data` stands in for the DATA of the options."""
    if data is None and options.data is None:
        return load_target(demo.demo_dataset())
    if data is None and options.data == IN_MEMORY:
        raise UserError("That run's images were in memory. Give DATA again.")
    return load_target(options.data if data is None else data, one_pass=one_pass, **options.data_options)


def run_options(folder: Path) -> RunOptions:
    """What the run that was saved in `folder` was asked, with the captions that it made as if they had been given."""
    options = saved_options(folder)
    made = options.makes_captions and (folder / NEW_CAPTIONS).exists()
    return options.model_copy(update={"captions": folder / NEW_CAPTIONS}) if made else options


def run_target(folder: Path, data: Data | None = None) -> Target:
    """The images and captions of the run that was saved in `folder`."""
    options = run_options(folder)
    if data is None and options.data is None and not (folder / "predictions.csv").exists():
        raise UserError(f"{folder} does not say where its images are. Give DATA.")
    return target_of(options, data)


def saved_record(folder: Path) -> dict[str, Any]:
    """The content of a run's run.yaml."""
    path = folder / "run.yaml"
    text = read_text(path)
    record = parse_yaml(text, path)  # It reports what is wrong, but reads numbers as text.
    if not (isinstance(record, dict) and "versions" in (record.get("decided") or ())):
        raise UserError(f"{path} is not the whole record of a run. Restore it.")
    return yaml.safe_load(text)


def read_predictions(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's predictions.csv."""
    path = folder / "predictions.csv"
    if not path.exists():
        raise UserError(f"{folder} holds no finished run. Give the output folder of sffda adapt.")
    rows = [dict(zip(_COLUMNS, cells, strict=True)) for cells in read_csv(path, _COLUMNS)]
    try:
        return [row | {"score": float(row["score"].replace(",", "."))} for row in rows]
    except ValueError:
        raise UserError(f"{path} has a score that is no number. Restore it.") from None


def predicted_images(folder: Path, data: Data | None = None) -> tuple[Target, list[dict[str, Any]]]:
    """The run's images, which must be as they were, and the row of predictions.csv for each."""
    table = read_predictions(folder)
    target = run_target(folder, data)
    numbered = [(row["file_name"], str(line)) for line, row in enumerate(table)]
    lines = join_by_path(numbered, target.file_names, folder / "predictions.csv")
    target = target.select([row for row, line in enumerate(lines) if line]).keyed()
    if target.digest() != read_json(folder / "metrics.json").get("data_digest"):
        raise UserError(f"These are not the images of the run in {folder}: some have changed or gone. Give its DATA.")
    return target, [table[int(line)] for line in lines if line]
