"""`sffda.evaluate`: a model's scores against labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sffda.analysis.metrics import score
from sffda.data.classes import ClassSpec
from sffda.data.sources import Data, load_target
from sffda.errors import UserError
from sffda.prediction import Model, classify, open_model
from sffda.training.arguments import Precision


def evaluate(
    model: Model,
    data: Data,
    *,
    captions: str | Path | None = None,
    root: str | Path | None = None,
    classes: ClassSpec | None = None,
    template: str | Sequence[str] | None = None,
    precision: Precision = "auto",
) -> dict[str, Any]:
    """Each head's scores, in percent, on the images of `data` that have a label. The keywords are `predict`'s."""
    target = load_target(data, root, captions)
    opened = open_model(model, target, classes, template)
    if all(label is None for label in target.labels(opened.class_names)):
        raise UserError("No image has a label among the model's classes. Keep each class in a subfolder of its name.")
    result = classify(opened, target, precision)
    labels = result.target.labels(result.class_names)
    return {
        "images": len(labels),
        "labelled": sum(label is not None for label in labels),
        "skipped": result.skipped,
        "heads": {name: score(head, labels, result.class_names) for name, head in result.heads.items()},
    }
