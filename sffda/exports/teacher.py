"""The answers that an export learns from and is checked against. DATA's own labels are never among them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from sffda.classifiers import SffdaForImageClassification
from sffda.data.classes import class_finder
from sffda.data.sources import Data, load_target
from sffda.data.target import Target, concatenate, image_keys
from sffda.errors import UserError
from sffda.evaluation.predictions import head_logits
from sffda.features.extraction import extract, require_readable
from sffda.files import read_json
from sffda.hardware import choose_hardware, short_of_memory
from sffda.run.saved import predicted_images, run_options
from sffda.solvers.distillation import Teacher

log = logging.getLogger(__name__)

type Answers = dict[str, tuple[int, float]]  # a class and its score, by the hash of an image


@dataclass(frozen=True)
class Predicted:
    """Distinct, readable images, and the [N, K] `logits` that `sffda predict` gives them without captions."""

    target: Target
    logits: Tensor

    @classmethod
    def by(cls, model: SffdaForImageClassification, target: Target) -> Self:
        """Copies of an image are left out, since one could be learned from and another checked."""
        distinct = {key: row for row, key in enumerate(image_keys(target.dataset))}
        with short_of_memory("Give fewer images as DATA."):
            extraction = extract(model.on_device(choose_hardware()), target, sorted(distinct.values()))
        require_readable(extraction.rows, extraction.skipped)
        return cls(target.select(extraction.rows), head_logits(model, extraction.features)["image-only"])

    def __len__(self) -> int:
        return len(self.logits)

    @property
    def labels(self) -> Tensor:
        return self.logits.argmax(dim=1)

    def select(self, rows: Sequence[int]) -> Self:
        return type(self)(self.target.select(rows), self.logits[list(rows)])


def taught_by_run(
    model: SffdaForImageClassification, run: Path, data: Data | None, target: Target
) -> tuple[Predicted, Teacher]:
    """The target's images and the run's --examples, with the run's labels. The model labels those that it never saw."""
    answers = _predictions(model, run, data)
    if examples := _examples(run):
        in_folders = zip(
            image_keys(examples.dataset), examples.labels(model.class_names, model.config.rejects), strict=True
        )
        answers |= {key: (label, 1.0) for key, label in in_folders if label is not None}
        target = concatenate([target, examples], ["data", "examples"]).keyed()
    predicted = Predicted.by(model, target)

    keys = image_keys(predicted.target.dataset)
    scores, labels = predicted.logits.softmax(dim=1).max(dim=1)
    for row, key in enumerate(keys):
        if key in answers:
            labels[row], scores[row] = answers[key]
    by_user = _learned_from(run) & answers.keys() if answers else set()
    return predicted, Teacher(predicted.logits, labels, scores, torch.tensor([key in by_user for key in keys]))


def _predictions(model: SffdaForImageClassification, run: Path, data: Data | None) -> Answers:
    """From predictions.csv, which also holds the labels that the user gave."""
    try:
        target, rows = predicted_images(run, data)
    except UserError as error:
        log.info("Learning the model's own answers, and not those of predictions.csv. The reason: %s", error)
        return {}
    find = class_finder(model.class_names)
    answers = {}
    for key, row in zip(image_keys(target.dataset), rows, strict=True):
        if (label := find(row["label"])) is None:
            raise UserError(f"{run / 'predictions.csv'} has the label {row['label']!r}, which is no class. Restore it.")
        answers[key] = label, row["score"]
    return answers


def _learned_from(run: Path) -> set[str]:
    """The hashes of the images that the user labelled."""
    metrics = run / "metrics.json"
    return set(read_json(metrics).get("learned_from", {}).values()) if metrics.exists() else set()


def _examples(run: Path) -> Target | None:
    if not (run / "run.yaml").exists() or not (examples := run_options(run).examples):
        return None
    try:
        return load_target(examples).keyed()
    except UserError as error:
        log.warning("The run's --examples are not at hand: %s", error)
        return None
