"""`sffda.adapt`: read the inputs, then encode, fit, score and save."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from sffda import distributed
from sffda.captioners.missing import with_missing_captions
from sffda.classifiers import SffdaForImageClassification
from sffda.config.data import IN_MEMORY
from sffda.config.settings import Configs, Settings
from sffda.data.description import describe_inputs
from sffda.data.sources import Data, is_on_disk, load_target
from sffda.data.target import Target, image_keys
from sffda.errors import UserError, examples
from sffda.evaluation.classifying import Classified, classify, extract_in_parts
from sffda.evaluation.predictions import baseline_heads
from sffda.features.cache import FeatureCache
from sffda.features.extraction import extract, image_stream
from sffda.hardware import Hardware, choose_hardware, short_of_memory
from sffda.hashing import fingerprint
from sffda.hub.access import push, pushing, reserve
from sffda.run.budget import images_in_budget
from sffda.run.dispatch import fit_run
from sffda.run.fitting import Fit
from sffda.run.folder import claim
from sffda.run.preparing import prepare_job, second_encoder
from sffda.run.result import Result
from sffda.run.resume import ResumeState
from sffda.run.saved import target_of
from sffda.run.scoring import build_result
from sffda.run.task import Task, reads_captions
from sffda.training.estimate import estimate
from sffda.training.tracking import tracker_names

log = logging.getLogger(__name__)


def adapt(data: Data | None = None, *, config: Configs = None, **options: Any) -> Result:
    """Adapt a backbone to unlabeled images. The keywords are the flags of `sffda adapt`.

    `data` is a path, a Hub id, a PIL image or a `datasets.Dataset`, or a list of those. Without it, the built-in
    demo runs. Nothing is saved unless `output` names a folder.
    """
    if data is None:
        return run(Settings.gather(options, config))
    on_disk = is_on_disk(data)
    return run(Settings.gather(options | {"data": data if on_disk else IN_MEMORY}, config), None if on_disk else data)


def run(settings: Settings, in_memory: Data | None = None) -> Result:
    options = settings.run
    start = time.perf_counter()
    target = target_of(options, in_memory, one_pass=not settings.entry)
    Task.of(settings, target)  # These three report a mistake before any image is opened.
    tracker_names(settings.training)
    hardware = choose_hardware(settings.training.precision, settings.training.device)
    with ExitStack() as stack:
        folder = None
        if options.output:
            claimed = claim(options.output, "adapt", options.overwrite, fingerprint([], settings.as_dict()))
            folder = distributed.run_on_main_process(stack.enter_context, claimed)
        if options.push_to_hub:
            distributed.run_on_main_process(reserve, options.push_to_hub, options.public)
        resume_state = ResumeState(folder.unfinished) if folder else None
        target = target.keyed() if settings.entry else target  # Training reads a file again, and must see no change.
        target = resume_state.fix(target) if resume_state else target
        with FeatureCache().trimmed(), short_of_memory("Adapt on fewer images with --max-images."):
            result = _adapt(settings, target, hardware, resume_state)
        result.metrics["arrived_later"] = files_added_since_start(settings, target)
        result.metrics["seconds"] = round(time.perf_counter() - start, 1)
        result.model.documents = distributed.run_on_main_process(result.documents)
        if folder:
            distributed.run_on_main_process(result.write, folder)
    if options.push_to_hub:
        return replace(result, url=distributed.run_on_main_process(_push, result, settings))
    return result


def _adapt(settings: Settings, target: Target, hardware: Hardware, resume_state: ResumeState | None) -> Result:
    options = settings.run
    task = Task.of(settings, target)
    _announce(settings, target, task)
    count = min(len(target), options.max_images or len(target))
    model = task.load_model(options, hardware.device)
    training = settings.training.resolved(count, len(task.names), model.vision.model_type) if task.trains else None
    model = model.on_device(hardware, training)
    second = second_encoder(settings, hardware)
    limit = options.max_images or images_in_budget(model, second)
    sample = sorted({*target.sample(limit, settings.training.seed), *task.labels})
    others = sorted(set(range(len(target))).difference(sample))
    if options.makes_captions and reads_captions(settings):
        target = with_missing_captions(target, [row for row in sample if row < len(target)], options, hardware)
    joined = task.with_examples(target)

    captions = [text for row in sample if reads_captions(settings) and (text := joined.captions[row])]
    images = image_stream(model.vision, joined.dataset.select(sample))
    cost = estimate(model, images, captions, training, len(others), second)
    log.info("Estimate on %s: %s%s.", hardware.device, cost, "" if target.is_keyed else ", less what is cached")
    cost.require_room(FeatureCache().root, options.output if distributed.is_main() else None)

    job, extraction = prepare_job(model, second, joined, sample, task, settings)
    if resume_state and task.trains:
        job = replace(job, resume=_training_state(resume_state, model, target, task, settings))
    fit = fit_run(job, task.open_set)

    if others and not options.max_images:
        reason = f"Adapted on a sample of {limit:,} images, to bound the memory. --max-images sets another size."
        fit = replace(fit, reasons=[*fit.reasons, reason])

    first = Classified.of(extraction, baseline_heads(model, extraction.features) | fit.heads())
    parts = [first, *_classify_others(model, fit, target, others)]
    return build_result(fit, Classified.merge(parts), target, set(sample), task, settings, hardware)


def _announce(settings: Settings, target: Target, task: Task) -> None:
    if settings.run.data is None:
        log.info("No DATA was given, so this is the demo: handwritten digits with model-generated captions.")
    describe_inputs(target, task.names, task.prompts)
    if task.labels:
        log.info("Learning from the %s labels that were given for that.", f"{len(task.labels):,}")
    if labelled := sum(label is not None for label in target.labels(task.answers, task.open_set)):
        log.info("%s images have a label in DATA, which only the final scores use.", f"{labelled:,}")
    if not task.trains and (unused := settings.training_options()):
        log.warning("This run trains nothing, so it does not use %s. Training needs a --method.", examples(unused))
    if settings.run.makes_captions and not reads_captions(settings):
        log.warning("The method %s reads no captions, so none are made.", settings.method_name)


def _training_state(
    state: ResumeState, model: SffdaForImageClassification, target: Target, task: Task, settings: Settings
) -> Path:
    weights = fingerprint(module for encoder in model.encoders for module in encoder.modules)
    inputs = image_keys(target.dataset), target.captions, task.prompts
    return state.training_state(inputs, weights, settings.method_code)


def _classify_others(
    backbone: SffdaForImageClassification, fit: Fit, target: Target, rows: list[int]
) -> Iterator[Classified]:
    """The images outside the sample, part by part."""
    for extraction in extract_in_parts(fit.model, target, rows) if rows else ():
        part = classify(fit.model, target, extraction)
        before = extract(backbone, target, part.rows) if fit.training and part.rows else extraction
        yield replace(part, heads=baseline_heads(backbone, before.features) | part.heads)


def files_added_since_start(settings: Settings, target: Target) -> list[str]:
    options = settings.run
    if not (target.root and isinstance(options.data, Path | list)):
        return []
    try:
        now = load_target(options.data, **options.model_copy(update={"captions": None}).data_options)
    except UserError, OSError:  # The work is done, and must be saved whatever has become of the folder.
        return []
    return sorted(set(now.file_names) - set(target.file_names))


def _push(result: Result, settings: Settings) -> str:
    repo_id = str(settings.run.push_to_hub)
    if result.output:
        return push(result.output, repo_id, public=settings.run.public)
    try:
        with pushing(repo_id):
            return result.model.push_to_hub(repo_id, private=not settings.run.public)
    except UserError as error:  # An exception would take the only copy of the model with it.
        log.error("%s The result's model.push_to_hub tries again.", error)
        return ""
