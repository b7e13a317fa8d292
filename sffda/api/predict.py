"""`sffda.predict`: a model's labels for a set of images."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from sffda.captioners.missing import with_missing_captions
from sffda.classifiers import Classifier, SffdaForImageClassification
from sffda.config.settings import InputOptions
from sffda.config.training import Precision
from sffda.data.classes import ClassSpec
from sffda.data.description import describe_inputs
from sffda.data.sources import Data, load_target
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.evaluation.classifying import classify_in_parts
from sffda.hardware import Hardware, choose_hardware
from sffda.hub.loading import kind_of, load_adapted, load_backbone, load_classifier

log = logging.getLogger(__name__)

type Model = str | Path | Classifier
type Templates = str | Sequence[str] | None


def predict(
    model: Model,
    data: Data,
    *,
    classes: ClassSpec | None = None,
    template: Templates = None,
    precision: Precision = "auto",
    device: str | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """A row of `file_name`, `label`, `score`, `head` and `runner_up` for each readable image.

    `data` is a path, a Hub id, a PIL image or a `datasets.Dataset`, or a list of those. The student answers where
    there is a caption and the model has one. `classes` and `template` are for a stock backbone, which classifies
    zero-shot. The other keywords are the flags of `sffda predict`.
    """
    return list(iterate_predictions(model, data, classes, template, precision, device, **options))


def iterate_predictions(
    model: Model,
    data: Data,
    classes: ClassSpec | None = None,
    template: Templates = None,
    precision: Precision = "auto",
    device: str | None = None,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """The rows of `predict`, a few thousand at a time."""
    hardware = choose_hardware(precision, device)
    opened, target = open_inputs(model, data, classes, template, hardware, InputOptions(**options))
    for part in classify_in_parts(opened, target, hardware):
        yield from part.final.rows([target.file_names[row] for row in part.rows], opened.class_names)


def open_inputs(
    model: Model, data: Data, classes: ClassSpec | None, template: Templates, hardware: Hardware, options: InputOptions
) -> tuple[Classifier, Target]:
    """The model, and the images with any captions that it can use."""
    target = load_target(data, one_pass=True, **options.data_options)
    opened = open_model(model, target, hardware.device, classes, template)
    prompts = opened.config.class_prompts if isinstance(opened, SffdaForImageClassification) else ()
    describe_inputs(target, opened.class_names, prompts)
    if not opened.reads_captions and (options.makes_captions or any(target.captions)):
        log.info("This model has no student head that reads captions, so none are used.")
    elif options.makes_captions:
        target = with_missing_captions(target, range(len(target)), options, hardware)
    return opened, target


def open_model(
    model: Model, target: Target, device: torch.device, classes: ClassSpec | None = None, template: Templates = None
) -> Classifier:
    kind = kind_of(model) if isinstance(model, str | Path) else None
    if kind == "backbone":
        chosen = target.classes(classes)
        return load_backbone(str(model), chosen.names, chosen.prompts(template), device)
    if classes is not None or template is not None:
        raise UserError("An adapted model has its own classes and prompts. Leave out --classes and --template.")
    if isinstance(model, str | Path):
        return load_adapted(model, needs_tokenizer=False) if kind == "adapted" else load_classifier(model)
    return model
