"""`sffda.adapt`: read the inputs, then encode, check, fit, judge and save."""

import copy
import logging
import random
import time
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import torch

from sffda import policy
from sffda.analysis.metrics import score
from sffda.data import demo
from sffda.data.classes import choose_classes
from sffda.data.priors import read_prior
from sffda.data.sources import Data, load_target
from sffda.data.target import Target
from sffda.errors import UserError, examples
from sffda.hub.folder import claim
from sffda.hub.loading import load_backbone
from sffda.models import SffdaForImageClassification
from sffda.prediction import Classified, classify
from sffda.result import Result
from sffda.settings import IN_MEMORY, Settings
from sffda.training.encoding import embed_images, require_readable
from sffda.training.estimate import estimate
from sffda.training.freezing import split_towers
from sffda.training.hardware import placed
from sffda.training.store import Store
from sffda.training.streams import ImageStream

log = logging.getLogger(__name__)

CHUNK = 4096  # images outside the sample that are classified between two trims of the cache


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
    shares = None if asked.class_prior is None else torch.tensor(read_prior(asked.class_prior, classes.names))
    captioned = sum(map(bool, target.captions))
    trains = policy.may_train(settings, captioned)

    with claim(asked.output, asked.overwrite) if asked.output else nullcontext() as folder:
        if asked.data is None:
            log.info("No DATA was given, so this is the demo: handwritten digits with model-generated captions.")
        labelled = sum(label is not None for label in target.labels(classes.names))
        message = "%d images, %d classes. %d images have a caption, and %d a label, which only the final scores use."
        log.info(message, len(target), len(classes.names), captioned, labelled)
        if not trains and (unused := settings.training_options()):
            log.warning("This run trains nothing, so it does not use %s. Training needs --captions.", examples(unused))
        model = load_backbone(asked.model, classes.names, prompts)
        policy.check_classes(model)
        with placed(model, settings.training.precision) as precision, Store().trimmed():
            outcome, classified = _fit(model, target, settings, shares, trains)
        result = _judge(model, target, settings, outcome, classified, precision)
        result.metrics["seconds"] = round(time.perf_counter() - start, 1)
        if folder:
            result.write(folder)
    return result


def _load(settings: Settings, dataset: datasets.Dataset | None) -> Target:
    asked = settings.run
    if asked.data is None:
        return load_target(demo.demo_dataset())
    if asked.data == IN_MEMORY and dataset is None:
        raise UserError("That run's images were a datasets.Dataset in memory. Give DATA again.")
    return load_target(asked.data if dataset is None else dataset, asked.root, asked.captions)


def _fit(
    model: SffdaForImageClassification, target: Target, settings: Settings, shares: torch.Tensor | None, trains: bool
) -> tuple[policy.Outcome, Classified]:
    everything, limit = range(len(target)), settings.run.max_images
    sample = sorted(random.Random(settings.training.seed).sample(everything, min(limit or len(target), len(target))))
    others = sorted(set(everything) - set(sample))
    args = settings.training.resolved() if trains else None
    if args:
        split_towers(model, args)
    stream = ImageStream(model, target.dataset.select(sample))
    captions = [text for row in sample if args and (text := target.captions[row])]
    cost = estimate(model, stream, captions, args, len(others))
    log.info("Estimate on %s: %s.", model.device, cost)
    cost.require_disk(stream.store.root, settings.run.output)

    rows, images, skipped = embed_images(model, stream, target, sample)
    require_readable(rows, skipped)
    shared = [model.tokenizer, model.image_processor, *([] if trains else [model.vlm])]
    original = copy.deepcopy(model, memo={id(part): part for part in shared})
    outcome = policy.Policy(model, original, target.dataset.select(rows), images, settings, shares).fit()

    parts = [Classified(rows, outcome.heads, skipped)]
    for start in range(0, len(others), CHUNK):
        chunk = others[start : start + CHUNK]
        part = classify(model, target, chunk)
        if part.rows:
            before = classify(original, target, part.rows).heads["image-only"]
            heads = {name: part.heads.get(name, part.heads["image-only"]) for name in outcome.heads}
            part = Classified(part.rows, heads | {"zero-shot": before}, part.skipped)
        parts.append(part)
        stream.store.trim()
    return outcome, Classified.merge(parts)


def _judge(
    model: SffdaForImageClassification,
    target: Target,
    settings: Settings,
    outcome: policy.Outcome,
    classified: Classified,
    precision: str,
) -> Result:
    target, names = target.select(classified.rows), model.class_names
    labels = target.labels(names)
    zero_shot, final = classified.heads["zero-shot"], classified.final
    rows = zip(final.rows(target.file_names, names), zero_shot.labels.tolist(), strict=True)
    metrics = {
        "images": len(target),
        "captioned": sum(map(bool, target.captions)),
        "labelled": sum(label is not None for label in labels),
        "skipped": classified.skipped,
        "changed": int((final.labels != zero_shot.labels).sum()),
        "verdict": outcome.verdict,
        "heads": {name: score(head, labels, names) for name, head in classified.heads.items()},
        "data_digest": target.digest(),
        "losses": outcome.losses,
    }
    decided = {
        "method": outcome.method,
        "reasons": outcome.reasons,
        "classes": names,
        "device": model.device.type,
        "precision": precision,
        "training": settings.training.resolved().model_dump() if outcome.losses else None,
        "versions": {package: version(package) for package in ("sffda", "torch", "transformers")},
    }
    predictions = [row | {"zero_shot": names[label]} for row, label in rows]
    return Result(model, predictions, metrics, {"asked": settings.asked(), "decided": decided}, settings.run.output)
