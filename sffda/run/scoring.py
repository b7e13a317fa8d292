"""From a finished fit to its predictions, metrics and record. Only here do DATA's own labels meet an answer."""

from importlib.metadata import version
from typing import Any

from sffda.config.data import is_hub_id
from sffda.config.settings import Settings
from sffda.data.target import Target, files_digest, image_keys
from sffda.evaluation import curves
from sffda.evaluation.account import account_of, next_step
from sffda.evaluation.captions import caption_proxies
from sffda.evaluation.certificate import certify
from sffda.evaluation.classifying import Classified
from sffda.evaluation.metrics import score
from sffda.hardware import Hardware, peak_memory
from sffda.run.fitting import Fit, Training
from sffda.run.result import Result
from sffda.run.task import Task


def build_result(
    fit: Fit,
    classified: Classified,
    target: Target,
    sample: set[int],
    task: Task,
    settings: Settings,
    hardware: Hardware,
) -> Result:
    """`sample` holds the rows of `target` that were adapted on."""
    options = settings.run
    names = task.answers
    taught = task.with_examples(target).select(sorted(task.labels))
    learned_from = dict(zip(taught.file_names, image_keys(taught.dataset), strict=True))
    classified = classified.before(len(target))  # The examples' rows follow DATA's.
    target = target.select(classified.rows)
    learned = set(learned_from.values())
    truth = zip(classified.keys, target.labels(names, task.open_set), strict=True)
    labels = [None if key in learned else label for key, label in truth]
    held_out = [row not in sample for row in classified.rows]
    fitted = [label for label, outside in zip(labels, held_out, strict=True) if not outside]
    fitted = [fitted[row] for row in fit.known_rows if row < len(fitted)] if fit.known_rows else fitted
    known = [None if label == len(task.names) else label for label in labels]
    zero_shot = classified.heads["zero-shot"].labels
    judged = fit.features.select(fit.known_rows).ids if fit.known_rows else fit.features.ids
    account = account_of(fit.known_labels(), fit.verdict, fit.solution, task.names, judged)
    metrics: dict[str, Any] = {
        "images": len(target),
        "captioned": sum(map(bool, target.captions)),
        "labelled": sum(label is not None for label in labels),
        "learned_from": learned_from,
        "skipped": classified.skipped,
        "blank": classified.blank,
        "changed": int((classified.final.labels != zero_shot).sum()),
        **account,
        "next_step": next_step(account, len(task.names), task.class_prior is not None, bool(task.labels)),
        "heads": {name: score(head, labels, names, task.open_set) for name, head in classified.heads.items()},
        "collapsed": fit.collapsed,
        "left_out": {name: score(head, fitted, names) for name, head in fit.left_out.items()},
        "certificate": certify(classified.heads, labels, held_out, options.teacher_error),
        "caption_proxies": caption_proxies(target.captions, known, names, task.prompts),
        "data_digest": files_digest(target.file_names, classified.keys),
    }
    metrics |= _of_training(fit.training, fitted, hardware) if fit.training else {"losses": []}
    decided = {
        "method": fit.method,
        "reasons": fit.reasons,
        "classes": names,
        "views": list(fit.features.views),
        "dataset": options.data if is_hub_id(options.data) else None,
        "device": hardware.device.type,
        "precision": hardware.precision,
        "training": fit.training.args.model_dump(mode="json") if fit.training else None,
        "versions": {package: version(package) for package in ("sffda", "torch", "transformers")},
    }
    rows = zip(classified.final.rows(target.file_names, names), zero_shot.tolist(), strict=True)
    predictions = [row | {"zero_shot": names[label]} for row, label in rows]
    pairs = zip(target.file_names, target.captions, strict=True)
    captions = [(name, text) for name, text in pairs if text and options.makes_captions]
    model = fit.model.on_device(Hardware(hardware.device, "fp32"))  # as a reloaded one computes
    record = {"asked": settings.as_dict(), "decided": decided}
    return Result(model, predictions, metrics, record, options.output, captions)


def _of_training(training: Training, labels: list[int | None], hardware: Hardware) -> dict[str, Any]:
    history = training.history
    cost = {
        "trainable_parameters": training.parameters,
        "steps_per_second": round(len(history.losses) / history.seconds, 3),
        "peak_memory_mb": round(peak_memory(hardware.device) / 1e6),
    }
    by_step = curves.of_training(history.observed, [labels[row] for row in training.rows])
    return {"cost": cost, "curves": by_step, **curves.of_epochs(history.answers, labels), "losses": history.losses}
