"""`sffda.adapt`: read the inputs, then encode, check, fit, judge and save."""

import copy
import logging
import random
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import torch

from sffda import policy, processes
from sffda.analysis.predictions import baseline_heads
from sffda.captioning import captioned
from sffda.continuation import Continuation
from sffda.data import demo
from sffda.data.classes import choose_classes, class_finder, match_classes
from sffda.data.priors import read_prior
from sffda.data.sources import Data
from sffda.data.target import Target, image_keys
from sffda.errors import UserError, examples
from sffda.hub.access import push, pushing, reserve
from sffda.hub.folder import claim
from sffda.hub.loading import load_backbone, load_classifier, source_classes
from sffda.judging import judged
from sffda.models import DpcForImageClassification, SffdaForImageClassification
from sffda.models.prompts import UNKNOWN
from sffda.prediction import Classified, classify
from sffda.result import Result
from sffda.runs import asked_target
from sffda.settings import IN_MEMORY, Configs, RunOptions, Settings
from sffda.training.encoding import embed_images, require_readable
from sffda.training.estimate import estimate
from sffda.training.freezing import split_towers
from sffda.training.hardware import placed, short_of_memory
from sffda.training.store import Store, fingerprint
from sffda.training.streams import ImageStream
from sffda.training.tracking import tracker_names

log = logging.getLogger(__name__)

CHUNK = 4096  # images outside the sample that are classified between two trims of the cache


def adapt(data: Data | None = None, *, config: Configs = None, **options: Any) -> Result:
    """Adapt a backbone to unlabeled images. The keywords are the flags of `sffda adapt`.

    Nothing is saved unless `output` names a folder. Without `data`, the built-in demo runs.
    """
    if isinstance(data, datasets.Dataset):
        return run(Settings.gather(options | {"data": IN_MEMORY}, config), data)
    return run(Settings.gather(options if data is None else options | {"data": data}, config))


def run(settings: Settings, dataset: datasets.Dataset | None = None) -> Result:
    asked, start = settings.run, time.perf_counter()
    target = asked_target(asked, dataset)
    _task(settings, target)  # so that a mistake is reported before any file is opened
    with ExitStack() as stack:
        name, continuation, folder = fingerprint([], settings.asked()), None, None
        if asked.output:
            folder = processes.by_main(stack.enter_context, claim(asked.output, asked.overwrite, name))
            continuation = Continuation(folder.unfinished)
        if asked.push_to_hub:
            processes.by_main(reserve, asked.push_to_hub, asked.public)
        target = continuation.fix(target.keyed()) if continuation else target.keyed()
        with Store().trimmed(), short_of_memory("Adapt on fewer images with --max-images."):
            result = _adapt(settings, target, continuation)
        result.metrics["arrived_later"] = _later(settings, target)
        result.metrics["seconds"] = round(time.perf_counter() - start, 1)
        result.model.documents = processes.by_main(result.documents)
        if folder:
            processes.by_main(result.write, folder)
    return replace(result, url=processes.by_main(_push, result, settings)) if asked.push_to_hub else result


def _task(settings: Settings, target: Target) -> tuple[list[str], list[list[str]], torch.Tensor | None, bool]:
    """The class names, their prompts and their shares, and whether the run may train."""
    asked = settings.run
    found = _source_names(asked, target) if asked.source_model else target.class_names
    classes = choose_classes(asked.classes, found)
    if asked.source_model:
        match_classes(classes.names, source_classes(asked.source_model))
    if asked.unknown and class_finder(classes.names)(UNKNOWN) is not None:
        raise UserError(f"With --unknown, no class may be named {UNKNOWN!r}. Give the others with --classes.")
    prompts = classes.prompts(asked.template or (demo.TEMPLATE if asked.data is None else None))
    shares = None if asked.class_prior is None else torch.tensor(read_prior(asked.class_prior, classes.names))
    tracker_names(settings.training)
    captions = len(target) if asked.makes_captions else sum(map(bool, target.captions))
    return classes.names, prompts, shares, policy.may_train(settings, captions)


def _source_names(asked: RunOptions, target: Target) -> list[str]:
    """The source model's classes, unless the data names one that it lacks, which is then reported."""
    names = source_classes(str(asked.source_model))
    strangers = None in map(class_finder(names), target.class_names)
    return target.class_names if strangers and not asked.unknown else names


def _adapt(settings: Settings, target: Target, continuation: Continuation | None) -> Result:
    asked = settings.run
    names, prompts, shares, trains = _task(settings, target)
    if asked.data is None:
        log.info("No DATA was given, so this is the demo: handwritten digits with model-generated captions.")
    labelled = sum(label is not None for label in target.labels(names))
    message = "%d images, %d classes. %d images have a caption, and %d a label, which only the final scores use."
    log.info(message, len(target), len(names), sum(map(bool, target.captions)), labelled)
    if not trains and (unused := settings.training_options()):
        log.warning("This run trains nothing, so it does not use %s. Training needs --captions.", examples(unused))
    model = load_backbone(asked.model, names, prompts, stretch=asked.resize == "stretch")
    policy.check_classes(model)
    if asked.source_model:
        source = load_classifier(asked.source_model)
        model = DpcForImageClassification.join(model, source, match_classes(names, source.class_names))

    everything = range(len(target))
    sample = random.Random(settings.training.seed).sample(everything, min(asked.max_images or len(target), len(target)))
    sample.sort()
    if asked.makes_captions and policy.reads_captions(settings):
        target = captioned(target, sample, asked, settings.training.precision)
    elif asked.makes_captions:
        log.warning("The method %s reads no captions, so none are made.", settings.method_name)
    resume = None
    if continuation and trains:
        inputs = image_keys(target.dataset), target.captions, prompts, shares is None or shares.tolist()
        code = Path(asked.method.rpartition(":")[0])
        weights = fingerprint(module for tower in model.towers for module in tower.modules)
        resume = continuation.training_state(inputs, weights, code.is_file() and code.read_bytes())
    with placed(model, settings.training.precision) as precision:
        outcome, classified = _fit(model, target, sample, settings, shares, trains, resume)
    return judged(model, target, set(sample), settings, outcome, classified, precision)


def _fit(
    model: SffdaForImageClassification,
    target: Target,
    sample: list[int],
    settings: Settings,
    shares: torch.Tensor | None,
    trains: bool,
    resume: Path | None,
) -> tuple[policy.Outcome, Classified]:
    others = sorted(set(range(len(target))) - set(sample))
    args = settings.training.resolved() if trains else None
    if args:
        split_towers(model, args)
    captions = [text for row in sample if args and policy.reads_captions(settings) and (text := target.captions[row])]
    cost = estimate(model, ImageStream(model, target.dataset.select(sample)), captions, args, len(others))
    log.info("Estimate on %s: %s.", model.device, cost)
    cost.require_room(Store().root, settings.run.output if processes.is_main() else None)

    rows, images, skipped = embed_images(model, target, sample)
    require_readable(rows, skipped)
    shared = [model.tokenizer, model.image_processor, *([] if trains else [model.vlm])]
    original = copy.deepcopy(model, memo={id(part): part for part in shared}) if others or not settings.entry else model
    outcome = policy.Policy(model, original, target.dataset.select(rows), images, settings, shares, resume).fit()

    parts = [Classified(rows, outcome.heads, skipped)]
    for start in range(0, len(others), CHUNK):
        part = classify(model, target, others[start : start + CHUNK])
        if part.rows:
            heads = part.heads | baseline_heads(original, embed_images(original, target, part.rows)[1])
            part = replace(part, heads={name: heads.get(name, heads["image-only"]) for name in outcome.heads})
        parts.append(part)
        Store().trim()
    return outcome, Classified.merge(parts)


def _later(settings: Settings, target: Target) -> list[str]:
    """The images that have come into the folder since the run fixed its list."""
    asked = settings.run
    if not (target.root and isinstance(asked.data, Path)):
        return []
    try:
        now = asked_target(asked.model_copy(update={"captions": None})).file_names
    except UserError:  # The work is done, and must be saved whatever has become of the folder.
        return []
    return sorted(set(now) - set(target.file_names))


def _push(result: Result, settings: Settings) -> str:
    repo_id, public = str(settings.run.push_to_hub), settings.run.public
    if result.output:
        return push(result.output, repo_id, public=public)
    try:
        with pushing(repo_id):
            return result.model.push_to_hub(repo_id, private=not public)
    except UserError as error:  # An exception would take the only copy of the model with it.
        log.error("%s The result's model.push_to_hub tries again.", error)
        return ""
