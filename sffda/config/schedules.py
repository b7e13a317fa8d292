"""What a training argument means when it is left unset. The epochs and the rates follow the set."""

from dataclasses import dataclass
from math import inf, sqrt
from typing import Any

_COMMON = {"rate_decay": "cosine", "patch_dropout": 0.5}
_ADAPTING = _COMMON | {"optimizer": "adamw", "head_epochs": 30, "augmentation": "none"}
SCHEDULES: dict[str, dict[str, Any]] = {
    "tail": _ADAPTING | {"patch_dropout": 0.75},
    "lora": _ADAPTING,
    "full": _COMMON | {"optimizer": "sgd", "head_epochs": 0, "augmentation": "crop"},
}
# By model type. SigLIP's towers hardly move at the rate of SGD that suits CLIP's, and its student then does harm.
BACKBONE_OPTIMIZERS = {"siglip": "adamw", "siglip2": "adamw"}
# Unclipped, the gradient of CLIP's patch embedding can grow tenfold in two steps of SGD, and destroy the tower.
GRADIENT_LIMITS = {"sgd": 0.3, "adamw": 0.0}

HEAD_RATE = 3e-2
MAX_EPOCHS_BY_STEPS = 10
REFERENCE_IMAGES = 480
REFERENCE_CLASSES = 31
REFERENCE_BATCH = 32
RATE_SUM_GROWTH = 0.375


@dataclass(frozen=True)
class ShortSchedule:
    """So many `steps` at the optimiser's rate, for up to `REFERENCE_IMAGES` of `REFERENCE_CLASSES` or more.

    Attributes:
        growth: The power of a larger set's size that the steps grow by.
        head_steps: The longest run in which the heads learn at `HEAD_RATE`.
    """

    steps: int
    rates: dict[str, float]
    growth: float
    max_epochs: float = inf
    head_steps: float = inf

    def epochs(self, images: int, classes: int) -> int:
        epochs = self.steps * _for_images(images) ** self.growth / max(1, images // REFERENCE_BATCH)
        return max(1, round(min(epochs, self.max_epochs) * _for_classes(classes)))

    def rate(self, images: int, classes: int, steps: int, optimizer: str) -> float:
        """The sum of all steps' rates depends on the set alone, so a longer run is gentler."""
        share = min(1, self.steps * _for_images(images) ** RATE_SUM_GROWTH * _for_classes(classes) / steps)
        return _rounded(share * _for_classes(classes) * self.rates[optimizer])

    def head_rate(self, classes: int, steps: int) -> float:
        """A longer run is gentler. With more classes, each is in fewer batches, so the full rate lasts longer."""
        share = min(1, self.head_steps * max(1, classes / REFERENCE_CLASSES) / steps)
        return _rounded(share * HEAD_RATE)


# Without crops, more than six epochs learn the captions' mistakes.
SHORT_SCHEDULES = {
    "tail": ShortSchedule(90, {"adamw": 1e-4, "sgd": 1e-4}, growth=0.75, max_epochs=6),
    "lora": ShortSchedule(90, {"adamw": 5e-4, "sgd": 5e-4}, growth=0.75, max_epochs=6),
    "full": ShortSchedule(180, {"adamw": 1e-5, "sgd": 7e-5}, growth=RATE_SUM_GROWTH, head_steps=180),
}


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def _for_images(images: int) -> float:
    return max(1, images / REFERENCE_IMAGES)


def _for_classes(classes: int) -> float:
    """With few classes, a batch's contrastive negatives are often of an image's own class, and long training harms."""
    return sqrt(min(1, classes / REFERENCE_CLASSES))
