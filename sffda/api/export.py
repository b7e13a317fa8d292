"""`sffda.export`: a model for those who run no remote code, with its size, its speed and its agreement."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sffda.classifiers import SffdaForImageClassification as Model
from sffda.config.settings import DEFAULT_SECOND_MODEL
from sffda.data.sources import Data, load_target
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.exports.base import Exported, megabytes, pixel_batches
from sffda.exports.card import export_card, summary
from sffda.exports.int8 import trace_encoders, write_int8
from sffda.exports.onnx import write_onnx
from sffda.exports.small import SmallClassifier
from sffda.exports.speed import measure_speed
from sffda.exports.stock import write_stock
from sffda.exports.teacher import Predicted, taught_by_run
from sffda.features.cache import FeatureCache
from sffda.files import writing
from sffda.hub.loading import kind_of, load_adapted
from sffda.run.folder import claim
from sffda.run.saved import run_target

__all__ = ["export", "summary"]

log = logging.getLogger(__name__)

FORMATS = ("onnx", "int8", "small", "stock")
FITTED_FORMATS = ("int8", "small")
CHECKED_IMAGES = 256  # int8 is fitted to as many others
LEARNED_IMAGES = 50_000  # by the small classifier, at most


def export(
    model: str | Path,
    data: Data | None = None,
    *,
    output: str | Path,
    format: str = "onnx",
    encoder: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write the model as `onnx` or `int8`, a `small` classifier on `encoder`, or its backbone as `stock`.

    It is fitted and checked on `data`, by default the run's own images. The other keywords describe `data`. Returns
    its `megabytes`, its `speedup`, and its `agreement` with `predict` in percent.
    """
    folder = Path(output).expanduser()
    run = Path(model).expanduser()
    if format not in FORMATS:
        raise UserError(f"Unknown format {format!r}. Choose from {', '.join(FORMATS)}.")
    if encoder and format != "small":
        raise UserError("--encoder is for --format small. Add that, or leave it out.")
    if kind_of(model) != "adapted":
        raise UserError(f"{model} is not an adapted model. Give the output of sffda adapt.")
    if folder.exists() and any(folder.glob("run.yaml")):
        raise UserError(f"{folder} holds a run, which the export would destroy. Choose another --output.")
    target = _own_images(run) if data is None else load_target(data, **options)
    if format in FITTED_FORMATS:
        _require_images(len(target or ()), format)

    with claim(folder, "export", overwrite) as claimed, writing(folder), FeatureCache().trimmed(), torch.no_grad():
        loaded = load_adapted(model)
        if target and format == "small":
            encoder = encoder or DEFAULT_SECOND_MODEL
            small = SmallClassifier(encoder, loaded)
            predicted, teacher = taught_by_run(loaded, run, data, _sample(target, LEARNED_IMAGES))
            exported, cross_validated = small.write(claimed.staging, predicted.target, teacher)
            agrees = cross_validated == predicted.labels
        elif target and format == "int8":
            exported, agrees = _export_int8(loaded, claimed.staging, target)
        else:
            exported = (write_onnx if format == "onnx" else write_stock)(loaded, claimed.staging)
            checked = Predicted.by(loaded, _sample(target, CHECKED_IMAGES)) if target else None
            agrees = _agrees(exported, checked) if checked else torch.zeros(0)
        report = {
            "format": format,
            "left_out": exported.left_out,
            "missing_classes": exported.missing_classes,
            "images": len(agrees),
            "own_images": data is None,
            "agreement": round(100 * float(agrees.float().mean()), 2) if len(agrees) else None,
            "megabytes": megabytes(claimed.staging),
            **measure_speed(loaded, exported),
        }
        claimed.write("README.md", export_card(loaded, model, encoder, report, exported.usage))
        claimed.publish()
    return report


def _export_int8(model: Model, folder: Path, target: Target) -> tuple[Exported, Tensor]:
    """It is fitted to one half of a sample, and checked on the other."""
    encoders = trace_encoders(model)
    sample = Predicted.by(model, _sample(target, 2 * CHECKED_IMAGES))
    _require_images(len(sample), "int8")
    checked = sample.target.sample(len(sample) // 2, seed=1)
    fitted = sorted(set(range(len(sample))).difference(checked))
    exported = write_int8(model, folder, encoders, sample.target.select(fitted))
    return exported, _agrees(exported, sample.select(checked))


def _own_images(run: Path) -> Target | None:
    try:
        return run_target(run)
    except UserError as error:
        log.warning("The run's own images are not at hand: %s", error)
        return None


def _require_images(count: int, format: str) -> None:
    if count < 2:
        raise UserError(f"--format {format} needs two or more distinct images, and has {count}. Give them as DATA.")


def _sample(target: Target, limit: int) -> Target:
    return target.select(target.sample(limit)).keyed()


def _agrees(exported: Exported, predicted: Predicted) -> Tensor:
    batches = pixel_batches(exported.encoder, predicted.target)
    return torch.cat([exported.logits(pixels).argmax(dim=1) for pixels in batches]) == predicted.labels
