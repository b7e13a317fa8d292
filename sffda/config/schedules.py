"""What a training argument means when it is left unset. The epochs and the towers' rate follow the set."""

from dataclasses import dataclass
from math import inf, sqrt
from typing import Any

_ADAPTING = {
    "head_epochs": 30,
    "optimizer": "adamw",
    "head_learning_rate": 3e-2,
    "rate_decay": "cosine",
    "augmentation": "none",
}
SCHEDULES: dict[str, dict[str, Any]] = {
    "tail": _ADAPTING | {"patch_dropout": 0.75},
    "lora": _ADAPTING | {"patch_dropout": 0.5},
    "full": {
        "head_epochs": 0,
        "optimizer": "sgd",
        "head_learning_rate": 1e-2,
        "rate_decay": "inverse",
        "augmentation": "crop",
        "patch_dropout": 0.0,
    },
}

MAX_EPOCHS_BY_STEPS = 10
REFERENCE_IMAGES = 480
REFERENCE_CLASSES = 31
REFERENCE_BATCH = 32


@dataclass(frozen=True)
class ShortSchedule:
    """So many `steps` at the optimiser's rate, for up to `REFERENCE_IMAGES` of `REFERENCE_CLASSES` or more."""

    steps: int
    rates: dict[str, float]
    max_epochs: float = inf

    def epochs(self, images: int, classes: int) -> int:
        epochs = self.steps * _for_images(images) / max(1, images // REFERENCE_BATCH)
        return max(1, round(min(epochs, self.max_epochs) * _for_classes(classes)))

    def rate(self, images: int, classes: int, steps: int, optimizer: str) -> float:
        """The sum of all steps' rates depends on the set alone, so a longer run is gentler.

        With the paper's epochs on Office-31's amazon and dslr, that of `full` is the paper's rate.
        """
        share = min(1, self.steps * sqrt(_for_images(images)) * _for_classes(classes) / steps)
        return float(f"{share * _for_classes(classes) * self.rates[optimizer]:.2g}")


# Without crops, more than six epochs learn the captions' mistakes.
SHORT_SCHEDULES = {
    "tail": ShortSchedule(90, {"adamw": 1e-4, "sgd": 1e-4}, max_epochs=6),
    "lora": ShortSchedule(90, {"adamw": 5e-4, "sgd": 5e-4}, max_epochs=6),
    "full": ShortSchedule(180, {"adamw": 3e-6, "sgd": 3e-5}),
}


def _for_images(images: int) -> float:
    return max(1, images / REFERENCE_IMAGES) ** 0.75


def _for_classes(classes: int) -> float:
    """With few classes, a batch's contrastive negatives are often of an image's own class, and long training harms."""
    return sqrt(min(1, classes / REFERENCE_CLASSES))
