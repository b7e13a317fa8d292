"""`sffda.source_model`: a stock classifier trained on labelled images, for DPC to start from."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sffda import distributed
from sffda.classifiers import StockClassifier
from sffda.config.data import DataOptions
from sffda.config.settings import DEFAULT_SOURCE_BACKBONE
from sffda.config.training import TrainingArguments
from sffda.data.classes import ClassSpec
from sffda.data.description import describe_inputs
from sffda.data.sources import Data, load_target
from sffda.data.target import Target
from sffda.errors import UserError, examples
from sffda.features.cache import FeatureCache
from sffda.features.extraction import extract, require_readable
from sffda.hardware import Hardware, choose_hardware
from sffda.hashing import fingerprint
from sffda.hub.card import card_text, licence_of, listed, named
from sffda.hub.loading import load_classifier
from sffda.methods.supervised import SMOOTHING, Supervised
from sffda.run.folder import claim
from sffda.solvers.linear_head import fit_probe
from sffda.training.trainer import Trainer

log = logging.getLogger(__name__)

FINE_TUNING = {
    "train": "full",
    "epochs": 40,  # unless `max_steps` ends it sooner
    "head_epochs": 0,
    "optimizer": "sgd",
    "learning_rate": 1e-3,
    "head_learning_rate": 3e-3,
    "gradient_limit": 3.0,
    "rate_decay": "inverse",
    "augmentation": "crop",
}
_CARD = """
# A source classifier

{base}, trained with `sffda source-model` on {images:,} labelled images: {how}. Its accuracy on other images was not
measured. It loads with `pipeline("image-classification")`, and `sffda adapt --method dpc` adapts it to a new domain.

The classes are: {classes}.
"""


def source_model(
    data: Data,
    *,
    output: str | Path,
    model: str | Path = DEFAULT_SOURCE_BACKBONE,
    classes: ClassSpec | None = None,
    overwrite: bool = False,
    **options: Any,
) -> StockClassifier:
    """Fit a new last layer on the frozen features. With `epochs` or `max_steps`, the network is then fine-tuned.

    The other keywords describe DATA, or are training arguments.
    """
    target = load_target(data, **{name: options.pop(name) for name in DataOptions.model_fields if name in options})
    args = TrainingArguments(**FINE_TUNING | options)
    names = target.classes(classes).names
    tunes = bool(options.get("epochs") or args.max_steps)
    if not tunes and (unused := options.keys() - {"precision", "seed", "device"}):
        raise UserError(f"Only the last layer is fitted, so {examples(unused)} would do nothing. Add --epochs.")
    target = target.select([row for row, label in enumerate(target.labels(names)) if label is not None]).keyed()
    _require_every_class(target, names)
    describe_inputs(target, names)

    with ExitStack() as stack, FeatureCache().trimmed():
        run = fingerprint([], str(model), names, args.model_dump(), target.digest())
        folder = distributed.run_on_main_process(
            stack.enter_context, claim(Path(output).expanduser(), "source-model", overwrite, run)
        )
        labels = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
        classifier = load_classifier(model, ignore_mismatched_sizes=True, num_labels=len(names), **labels)
        hardware = choose_hardware(args.precision, args.device)
        if hardware.device.type == "cpu" and hardware.precision == "bf16":  # There torch's fused attention is slower.
            classifier.classifier.set_attn_implementation("eager")
        target, truth = _fit_last_layer(classifier, target, hardware)
        if tunes:
            folder.unfinished.mkdir(parents=True, exist_ok=True)
            resume = folder.unfinished / f"training-{fingerprint([classifier])}.pt"
            Trainer(classifier, Supervised(truth), args, train_dataset=target.dataset, resume=resume).train()
        if distributed.is_main():
            base = None if Path(model).exists() else str(model)
            how = "the last layer, and then fine-tuning" if tunes else "the last layer alone"
            body = _CARD.format(base=named(base), images=len(target), how=how, classes=listed(names))
            card = card_text(body, base, pipeline_tag="image-classification", **licence_of(str(model)))
            folder.write("README.md", card)
            for part in (classifier.classifier, classifier.image_processor):
                part.save_pretrained(folder.staging)
            folder.publish()
    return classifier


def _require_every_class(target: Target, names: list[str]) -> None:
    if missing := sorted(set(names) - {names[label] for label in target.labels(names) if label is not None}):
        raise UserError(f"No image is labelled {examples(missing)}. Keep each class's images in a subfolder.")


def _fit_last_layer(model: StockClassifier, target: Target, hardware: Hardware) -> tuple[Target, Tensor]:
    """Returns the readable images and their labels."""
    (last,) = model.vision.exit
    place = next(name for name, module in model.classifier.named_modules() if module is last)
    model.classifier.set_submodule(place, nn.Identity())  # The "logits" are now the layer's inputs.
    extraction = extract(model.on_device(hardware), target, range(len(target)))
    model.classifier.set_submodule(place, last.to(model.device))
    require_readable(extraction.rows, extraction.skipped)
    target = target.select(extraction.rows)
    _require_every_class(target, model.class_names)
    truth = torch.tensor(target.labels(model.class_names))
    probs = (1 - SMOOTHING) * F.one_hot(truth) + SMOOTHING / last.out_features
    weight, bias = distributed.run_on_main_process(fit_probe, extraction.features.images, probs)
    last.load_state_dict({"weight": weight, "bias": bias})
    log.info("Fitted the last layer to %d images of %d classes.", len(truth), len(weight))
    return target, truth
