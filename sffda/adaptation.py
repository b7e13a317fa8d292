"""`sffda.adapt`: read the inputs, then encode, check, fit, judge and save."""

import logging
import time
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets

from sffda import policy
from sffda.analysis.metrics import score
from sffda.analysis.predictions import Predictions
from sffda.data import demo
from sffda.data.classes import choose_classes
from sffda.data.sources import Data, load_target
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.hub.folder import claim
from sffda.hub.loading import load_backbone
from sffda.models import SffdaForImageClassification
from sffda.result import Result
from sffda.settings import IN_MEMORY, Settings
from sffda.training.encoding import embed_images
from sffda.training.estimate import estimate
from sffda.training.freezing import split_towers
from sffda.training.hardware import placed
from sffda.training.store import Store
from sffda.training.streams import ImageStream

log = logging.getLogger(__name__)


def adapt(data: Data | None = None, *, config: str | Path | None = None, **options: Any) -> Result:
    """Adapt a backbone to unlabeled images. The keywords are the flags of `sffda adapt`.

    Nothing is saved unless `output` names a folder. Without `data`, the built-in demo runs.
    """
    if isinstance(data, datasets.Dataset):
        return run(Settings.gather(options | {"data": IN_MEMORY}, config), data)
    return run(Settings.gather(options if data is None else options | {"data": data}, config))


def run(settings: Settings, dataset: datasets.Dataset | None = None) -> Result:
    asked, start = settings.run, time.perf_counter()
    target = _load(settings, dataset)
    classes = choose_classes(asked.classes, target.class_names)
    prompts = classes.prompts(asked.template or (demo.TEMPLATE if asked.data is None else None))
    policy.check_inputs(settings, target)
    labelled = sum(label is not None for label in target.labels(classes.names))
    counts = len(target), len(classes.names), sum(map(bool, target.captions)), labelled
    with claim(asked.output, asked.overwrite) if asked.output else nullcontext() as folder:
        log.info(
            "%d images of %d classes: %d with a caption, %d with a label (used only for the final scores).", *counts
        )
        model = load_backbone(asked.model, classes.names, prompts)
        try:
            with placed(model, settings.training.precision) as precision:
                result = _adapt(model, target, settings, precision)
        finally:
            Store().trim()
        result.metrics["seconds"] = round(time.perf_counter() - start, 1)
        if folder:
            result.write(folder.staging)
            folder.publish()
    return result


def _load(settings: Settings, dataset: datasets.Dataset | None) -> Target:
    asked = settings.run
    if asked.data is None:
        if asked.classes or asked.captions or asked.root:
            raise UserError("There are classes or captions but no images. Give DATA, a folder or a list file.")
        log.info("No DATA was given, so this is the demo: handwritten digits with model-generated captions.")
        return load_target(demo.demo_dataset())
    if asked.data == IN_MEMORY and dataset is None:
        raise UserError("That run's images were a datasets.Dataset in memory. Give DATA again.")
    return load_target(asked.data if dataset is None else dataset, asked.root, asked.captions)


def _adapt(model: SffdaForImageClassification, target: Target, settings: Settings, precision: str) -> Result:
    args = settings.training.resolved() if policy.may_train(settings, target) else None
    if args:
        split_towers(model, args)
    stream = ImageStream(model, target.dataset)
    cost = estimate(model, stream, [caption for caption in target.captions if caption and args], args)
    log.info("Estimate on %s in %s: %s.", model.device, precision, cost)
    cost.require_disk(stream.store.root, settings.run.output)

    target, images, skipped = embed_images(stream, target)
    zero_shot = Predictions.from_logits(model.image_head(images.to(model.device)), "image-only")
    outcome = policy.fit(model, target.dataset, images, settings)

    names, labels = model.class_names, target.labels(model.class_names)
    rows = outcome.final.rows(target.file_names, names)
    metrics = {
        "images": len(target),
        "captioned": sum(map(bool, target.captions)),
        "labelled": sum(label is not None for label in labels),
        "skipped": skipped,
        "changed": int((outcome.final.labels != zero_shot.labels).sum()),
        "heads": {name: score(head, labels, names) for name, head in {"zero-shot": zero_shot, **outcome.heads}.items()},
        "losses": outcome.losses,
    }
    decided = {
        "method": outcome.method,
        "classes": names,
        "device": model.device.type,
        "precision": precision,
        "training": args.model_dump() if args and outcome.losses else None,
        "versions": {package: version(package) for package in ("sffda", "torch", "transformers")},
    }
    predictions = [
        row | {"zero_shot": names[label]} for row, label in zip(rows, zero_shot.labels.tolist(), strict=True)
    ]
    return Result(model, predictions, metrics, {"asked": settings.asked(), "decided": decided}, settings.run.output)
