"""`sffda.evaluate`: a model's scores against labels, and its gain over another."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sffda import distributed
from sffda.api.predict import Model, open_inputs, open_model
from sffda.classifiers import Classifier, SffdaForImageClassification
from sffda.config.settings import InputOptions
from sffda.config.training import Precision
from sffda.data.classes import ClassSpec, class_finder
from sffda.data.joining import join_by_path
from sffda.data.labels import OTHER, LabelFile, read_labels
from sffda.data.sources import Data
from sffda.data.target import Target, image_keys
from sffda.errors import UserError
from sffda.evaluation import proof
from sffda.evaluation.classifying import classify_all
from sffda.evaluation.measured import in_words, measure, threshold_table
from sffda.evaluation.metrics import score
from sffda.files import read_json, write_atomically
from sffda.hardware import Hardware, choose_hardware
from sffda.hub.loading import kind_of, load_backbone
from sffda.run.saved import read_predictions

log = logging.getLogger(__name__)

type Answers = dict[int, str]  # from a row of the target to a class name


@dataclass(frozen=True)
class Recorded:
    """The answers in a run's predictions.csv."""

    final: Answers
    zero_shot: Answers
    scores: dict[int, float]


def evaluate(
    model: Model,
    data: Data,
    *,
    labels: str | Path | None = None,
    against: Model | None = None,
    to_label: str | Path | None = None,
    classes: ClassSpec | None = None,
    template: str | Sequence[str] | None = None,
    precision: Precision = "auto",
    device: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Each head's scores in percent and, with `labels` or `against`, a comparison.

    Args:
        labels: A CSV of `file_name` and `label`, in place of the data's own labels.
        against: The model to compare with. By default it is the zero-shot backbone.
        to_label: Where to write a sample of the images on which the two disagree, for someone to label.

    The other keywords are `predict`'s.
    """
    if to_label and Path(to_label).exists():
        raise UserError(f"{to_label} exists and may hold labels. Give --to-label a new name.")
    hardware = choose_hardware(precision, device)
    opened, target = open_inputs(model, data, classes, template, hardware, InputOptions(**options))
    names = opened.class_names
    open_set = isinstance(opened, SffdaForImageClassification) and opened.config.rejects
    classes_or_none = names if open_set else [*names, OTHER]
    file = read_labels(Path(labels).expanduser(), target, names) if labels else None
    truth = file.labels if file else target.labels(names, open_set)
    truth = [label and min(label, len(classes_or_none) - 1) for label in truth]  # "other" is then "unknown"
    metrics = _run_metrics(model)
    learned_from = set(metrics.get("learned_from", {}).values())
    target = target.keyed()
    keys = image_keys(target.dataset)
    truth = [None if key in learned_from else label for key, label in zip(keys, truth, strict=True)]
    if all(label is None for label in truth) and not to_label:
        raise UserError("No image has a label among the model's classes. Give each a subfolder, or add --labels.")

    result = classify_all(opened, target, hardware)
    known = {row: classes_or_none[label] for row in result.rows if (label := truth[row]) is not None}
    report: dict[str, Any] = {"images": len(result.rows), "labelled": len(known), "skipped": result.skipped}
    report |= {"unmatched": file.unmatched} if file and file.unmatched else {}
    scored = [truth[row] for row in result.rows]
    heads = {name: score(head, scored, classes_or_none, open_set) for name, head in result.heads.items()}
    if not (labels or against or to_label):
        return report | {"heads": heads}

    # On the images of its own run, a model is held to the answers in predictions.csv: its sheet was drawn from those.
    recorded = _recorded(Path(str(model)), metrics.get("data_digest"), target, result.rows) if metrics else None
    if recorded and len(recorded.final) < len(result.rows) and not (file and file.is_sheet):
        recorded = None  # Photos have come since. Only a sheet is still about the run's own.
    ours = recorded.final if recorded else result.answers(names)
    ours = {row: answer for row, answer in ours.items() if keys[row] not in learned_from}
    theirs = recorded.zero_shot if recorded and not against else _baseline(against, opened, target, hardware)
    disputes = [proof.disputed(ours, theirs), *([proof.disputed(ours, recorded.zero_shot)] if recorded else [])]
    if to_label:
        sheet = proof.sheet([target.file_names[row] for row in disputes[0]], seed=0)
        distributed.run_on_main_process(write_atomically, Path(to_label), sheet)

    drawn_from = _drawn_from(file, set(known), disputes, target.file_names) if file else None
    if drawn_from is None or len(known) == len(result.rows):  # Disputed images alone say nothing of accuracy.
        report["heads"] = heads
        if known:
            scores = recorded.scores if recorded else dict(zip(result.rows, result.final.scores.tolist(), strict=True))
            report["measured"] = measure(ours, scores, theirs, known)
            log.info("%s", in_words(report["measured"], "the other model" if against else "zero-shot"))
            log.info("%s", threshold_table(report["measured"]))
    compared = {"answers": "predictions.csv" if recorded else list(result.heads)[-1]}
    return report | {"comparison": compared | proof.compare(ours, theirs, known, drawn_from)}


def _drawn_from(file: LabelFile, rows: set[int], disputes: list[list[int]], file_names: list[str]) -> list[int] | None:
    """The rows of which the labelled `rows` are a random sample. None stands for all."""
    for disputed in disputes:
        marks = {proof.mark([file_names[row] for row in disputed])}
        if rows <= set(disputed) and (file.marks <= marks or not file.is_sheet):
            return disputed
    if not file.is_sheet:
        return None
    log.warning("This sheet is no sample of these disagreements, so its labels speak only for their own images.")
    return sorted(rows)


def _run_metrics(model: Model) -> dict[str, Any]:
    """The content of metrics.json, if `model` is the folder of a run."""
    is_run = isinstance(model, str | Path) and Path(model, "metrics.json").exists()
    return read_json(Path(str(model), "metrics.json")) if is_run else {}


def _recorded(run: Path, digest: str | None, target: Target, rows: list[int]) -> Recorded | None:
    """The run's answers, if all of its images, whose hash is `digest`, are among these `rows`."""
    predictions = run / "predictions.csv"
    if not predictions.exists():
        return None
    table = read_predictions(run)
    numbered = [(row["file_name"], str(line)) for line, row in enumerate(table)]
    try:
        lines = join_by_path(numbered, [target.file_names[row] for row in rows], predictions)
    except UserError:  # These are other images, with names like the run's.
        return None
    found = {row: table[int(line)] for row, line in zip(rows, lines, strict=True) if line}
    if target.select(list(found)).digest() == digest:
        columns = [{row: cells[column] for row, cells in found.items()} for column in ("label", "zero_shot", "score")]
        return Recorded(*columns)
    if target.select(rows).digest() == digest:
        raise UserError(
            f"{predictions} has lost some of its rows. Restore it, or remove it to use the model's answers."
        )
    return None


def _baseline(against: Model | None, model: Classifier, target: Target, hardware: Hardware) -> Answers:
    """The other model's answers, in our spelling. A stock backbone gets our prompts."""
    config = model.config if isinstance(model, SffdaForImageClassification) else None
    against = config and config.base_model if against is None else against
    if against is None:
        raise UserError("This model does not name its backbone, which may be a local folder. Give one with --against.")
    if not (isinstance(against, str | Path) and kind_of(against) == "backbone"):
        baseline = open_model(against, target, hardware.device)
    elif config:
        names = model.class_names[: len(config.class_prompts)]
        baseline = load_backbone(against, names, config.class_prompts, hardware.device)
    else:
        baseline = open_model(against, target, hardware.device, model.class_names)
    find = class_finder(model.class_names)
    spelled = [name if (index := find(name)) is None else model.class_names[index] for name in baseline.class_names]
    return classify_all(baseline, target, hardware).answers(spelled)
