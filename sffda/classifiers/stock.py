"""Any image classifier of transformers, behind the interface of our own."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from sffda.classifiers.encoders import HasEncoders
from sffda.data.preprocessing import Preprocessor, load_image_processor
from sffda.encoders.stock import SAFE_LOADING, ClassifierEncoder
from sffda.models.modeling_sffda import Views


class StockClassifier(HasEncoders, nn.Module):
    """A stock checkpoint with its image processor. Prediction needs only its `logits` and `id2label`."""

    ENCODERS: ClassVar[tuple[str, ...]] = ("vision",)
    has_student = False
    reads_captions = False

    def __init__(self, classifier: Any, image_processor: Any) -> None:
        super().__init__()
        self.classifier = classifier
        self.image_processor = image_processor

    @classmethod
    def from_pretrained(cls, source: str | Path, **options: Any) -> Self:
        options |= SAFE_LOADING
        classifier = AutoModelForImageClassification.from_pretrained(source, dtype=torch.float32, **options)
        classifier.config.name_or_path = ""
        vars(classifier.config).pop("label_names", None)  # timm's copy of id2label, which would outlive new labels
        return cls(classifier, load_image_processor(source)).eval()

    @cached_property
    def vision(self) -> Any:  # type: ignore[override]
        encoder = ClassifierEncoder(self.classifier, Preprocessor(self.image_processor))
        return encoder.configured(dtype=self.compute_dtype)

    @property
    def device(self) -> torch.device:
        return self.classifier.device

    @property
    def class_names(self) -> list[str]:
        return [name for _, name in sorted(self.classifier.config.id2label.items())]

    def image_logits(self, views: Views) -> dict[str, Tensor]:
        return {"image-only": views["backbone"]}
