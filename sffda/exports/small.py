"""`--format small`: a stock classifier of transformers on a small encoder, which learns the run's labels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sffda.classifiers import SffdaForImageClassification, StockClassifier
from sffda.data.target import Target
from sffda.encoders.base import Encoder
from sffda.encoders.stock import VisionOnlyEncoder
from sffda.errors import UserError
from sffda.exports.base import Exported
from sffda.features.extraction import image_stream
from sffda.hardware import choose_hardware
from sffda.hub.loading import load_classifier, load_vision_only
from sffda.solvers.distillation import Teacher, distil

_USAGE = """from transformers import pipeline

classify = pipeline("image-classification", "path/to/this/model")
answers = classify("photo.jpg")"""


class SmallClassifier:
    """The stock classifier on the encoder `name`, whose linear `head` has yet to learn the model's classes."""

    def __init__(self, name: str | Path, model: SffdaForImageClassification) -> None:
        self.model = model
        labels = {"id2label": model.config.id2label, "label2id": model.config.label2id}
        self.stock = load_classifier(name, ignore_mismatched_sizes=True, num_labels=len(model.class_names), **labels)
        self.head = _linear_head(self.stock, name)
        self.encoder = self._encoder(name)

    def _encoder(self, name: str | Path) -> Encoder:
        """One that gives the inputs of the head."""
        hardware = choose_hardware()
        if self.stock.classifier.config.model_type == "dinov2":  # They are a run's second view, and so in the cache.
            return load_vision_only(name, hardware)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)  # A random head would give the features a new fingerprint each time.
        classifier = self.stock.classifier.to(hardware.device)
        return _HeadInputs(classifier, [classifier], self.stock.vision.preprocess).configured(dtype=hardware.dtype)

    def write(self, folder: Path, target: Target, teacher: Teacher) -> tuple[Exported, Tensor]:
        """Learn the teacher's answers for the target's images. Also returns each one's cross-validated answer."""
        names = self.model.class_names
        present = set(teacher.labels.tolist())
        if len(present) < 2:
            raise UserError(f"Every image is labelled {names[min(present)]!r}. Give DATA of two or more classes.")
        features = image_stream(self.encoder, target.dataset).embeddings()
        distilled = distil(features, teacher)
        self.head.load_state_dict({"weight": distilled.weight, "bias": distilled.bias})
        self.stock.classifier.save_pretrained(folder)
        self.stock.image_processor.save_pretrained(folder)

        saved = load_classifier(folder)
        extras = {
            "the student head": self.model.has_student,
            'the answer "unknown" for kinds of image that it did not learn from': self.model.config.rejects,
        }
        exported = Exported(
            lambda pixels: saved.classifier(**pixels).logits,
            saved.vision,
            _USAGE,
            [name for name, lacking in extras.items() if lacking],
            [name for label, name in enumerate(names) if label not in present],
        )
        return exported, distilled.cross_validated


class _HeadInputs(VisionOnlyEncoder):
    """What a whole classifier gives to its last linear layer."""

    def forward(self, inputs: Any) -> Tensor:
        return _run_to_last_layer(self.backbone, inputs)[0]


def _linear_head(stock: StockClassifier, name: str | Path) -> nn.Linear:
    """The layer that alone turns features into logits."""
    head = _last_layer(stock.classifier)
    pixels = torch.ones(1, 3, *[stock.vision.preprocess.size] * 2)
    if head is not None and head.bias is not None:
        features, logits = _run_to_last_layer(stock.classifier, pixels)
        if torch.equal(head(features), logits):
            return head
    raise UserError(f"The classifier of {name} does not end in one linear layer. Choose another --encoder.")


def _last_layer(classifier: nn.Module) -> Any:
    return next((module for module in reversed(list(classifier.modules())) if isinstance(module, nn.Linear)), None)


def _run_to_last_layer(classifier: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """That layer's inputs, and the classifier's logits."""
    seen: list[Tensor] = []
    with _last_layer(classifier).register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        logits = classifier(pixel_values=pixels).logits
    return seen[-1], logits
