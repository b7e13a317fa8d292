"""`sffda.predict`: a model's labels for a set of images."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sffda.analysis.predictions import Embeddings, Predictions, predict_heads
from sffda.data.classes import ClassSpec, choose_classes
from sffda.data.sources import Data, load_target
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.hub.loading import is_adapted, load_adapted, load_backbone
from sffda.models import SffdaForImageClassification
from sffda.training.arguments import Precision
from sffda.training.encoding import embed_captions, embed_images
from sffda.training.hardware import placed
from sffda.training.streams import ImageStream

log = logging.getLogger(__name__)

Model = str | Path | SffdaForImageClassification


@dataclass(frozen=True)
class Classified:
    """Each head's predictions for the readable part of a target."""

    target: Target
    class_names: list[str]
    heads: dict[str, Predictions]
    skipped: dict[str, str]


def predict(
    model: Model,
    data: Data,
    *,
    captions: str | Path | None = None,
    root: str | Path | None = None,
    classes: ClassSpec | None = None,
    template: str | Sequence[str] | None = None,
    precision: Precision = "auto",
) -> list[dict[str, Any]]:
    """A row of `file_name`, `label`, `score`, `head` and `runner_up` for each readable image.

    The student answers where there is a caption and the model has one. `classes` and `template` are for a stock
    CLIP or SigLIP checkpoint, which classifies zero-shot.
    """
    target = load_target(data, root, captions)
    result = classify(open_model(model, target, classes, template), target, precision)
    predictions = result.heads.get("student", result.heads["image-only"])
    return predictions.rows(result.target.file_names, result.class_names)


def open_model(
    model: Model, target: Target, classes: ClassSpec | None = None, template: str | Sequence[str] | None = None
) -> SffdaForImageClassification:
    if not isinstance(model, SffdaForImageClassification) and not is_adapted(model):
        chosen = choose_classes(classes, target.class_names)
        return load_backbone(model, chosen.names, chosen.prompts(template))
    if classes is not None or template is not None:
        raise UserError("An adapted model has its own classes and prompts. Leave out --classes and --template.")
    return model if isinstance(model, SffdaForImageClassification) else load_adapted(model)


def classify(model: SffdaForImageClassification, target: Target, precision: Precision = "auto") -> Classified:
    if any(target.captions) and not model.config.has_student:
        log.info("This model has no student head, so the captions are not used.")
    with placed(model.eval(), precision):
        stream = ImageStream(model, target.dataset)
        target, images, skipped = embed_images(stream, target)
        captions = embed_captions(model, target.captions if model.config.has_student else [])
        stream.store.trim()
    return Classified(target, model.class_names, predict_heads(model, Embeddings(images, *captions)), skipped)
