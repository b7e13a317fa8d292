"""A finished run, opened again so that the default method can learn from more labels."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sffda.config.data import IN_MEMORY
from sffda.config.settings import RunOptions, Settings
from sffda.config.training import TrainingArguments
from sffda.data.labels import label_finder
from sffda.data.sources import Data, is_on_disk
from sffda.data.target import Target
from sffda.files import read_json
from sffda.hardware import choose_hardware
from sffda.run.budget import images_in_budget
from sffda.run.fitting import Job
from sffda.run.preparing import prepare_job, second_encoder
from sffda.run.saved import predicted_images, run_options, saved_record
from sffda.run.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reopened:
    """The images of a run, followed in `job` by those of its --examples.

    Attributes:
        predictions: The row of predictions.csv for each image of `target`.
        labels: The classes that the run learned from, by row of `job`.
    """

    target: Target
    predictions: list[dict[str, Any]]
    job: Job
    labels: dict[int, int]


def reopen(folder: Path, data: Data | None = None, device: str | None = None) -> Reopened:
    """Its classes and its labels are those that it saved, whatever has become of the files that gave them."""
    target, predictions = predicted_images(folder, data)
    record = saved_record(folder)
    prompts = read_json(folder / "config.json")["class_prompts"]
    names = record["decided"]["classes"][: len(prompts)]
    options = run_options(folder).model_dump() | {
        "classes": dict(zip(names, prompts, strict=True)),
        "template": "{}",
        "method": "graph-mixture" if record["asked"]["method"] == "graph-mixture" else "auto",
        **dict.fromkeys(("labels", "source_model", "captioner", "endpoint", "key_variable", "max_images")),
        "push_to_hub": None,  # What is made of it stays on this machine.
        **({} if data is None else {"data": data if is_on_disk(data) else IN_MEMORY}),
    }
    training = TrainingArguments(seed=record["asked"]["seed"], precision=record["asked"]["precision"], device=device)
    settings = Settings(RunOptions(**options), training, {})

    task = Task.of(settings, target)
    learned_from = read_json(folder / "metrics.json").get("learned_from", {})
    find = label_finder(names)
    given = {row: find(each["label"]) for row, each in enumerate(predictions) if each["file_name"] in learned_from}
    labels = {row: label for row, label in given.items() if label is not None} | task.labels
    hardware = choose_hardware(training.precision, device)
    model = task.load_model(settings.run, hardware.device).on_device(hardware)
    second = second_encoder(settings, hardware)
    joined = task.with_examples(target)
    sample = sorted({*target.sample(images_in_budget(model, second), training.seed), *labels})
    job, extraction = prepare_job(model, second, joined, sample, replace(task, labels={}), settings)
    shown = [row for row in sample if row < len(target)]
    if len(shown) < len(target):
        log.warning("Taking a sample of %s of the run's images, to bound the memory.", f"{len(shown):,}")
    by_place = {place: labels[row] for place, row in enumerate(extraction.rows) if row in labels}
    return Reopened(target.select(shown), [predictions[row] for row in shown], job, by_place)
