"""What a training argument means when it is left unset."""

from math import sqrt
from typing import Any

SCHEDULES: dict[str, dict[str, Any]] = {
    "tail": {
        "epochs": 3,
        "head_epochs": 30,
        "optimizer": "adamw",
        "learning_rate": 1e-5,
        "head_learning_rate": 3e-2,
        "augmentation": "none",
    },
    "lora": {
        "epochs": 3,
        "head_epochs": 30,
        "optimizer": "adamw",
        "learning_rate": 1e-4,
        "head_learning_rate": 3e-2,
        "augmentation": "none",
    },
    "full": {
        "head_epochs": 0,
        "optimizer": "sgd",
        "head_learning_rate": 1e-2,
        "augmentation": "crop",
    },
}

REFERENCE_BATCH = 32
MIN_STEPS = 180
MAX_RATES = {"sgd": 3e-5, "adamw": 3e-6}


def short_epochs(images: int) -> int:
    """The epochs of `full`: 12 for 500 images, 8 for 3,000 and 4 for 30,000."""
    return max(1, round(_short_steps(images) / max(1, images // REFERENCE_BATCH)))


def short_rate(images: int, steps: int, optimizer: str) -> float:
    """The towers' rate in `full`. The sum of all steps' rates depends on the set alone, so a longer run is gentler.

    With the paper's epochs on Office-31's amazon and dslr, this gives the paper's rate.
    """
    total = 4e-4 * sqrt(_short_steps(images))
    return float(f"{min(MAX_RATES[optimizer], total / steps):.2g}")


def _short_steps(images: int) -> float:
    return max(MIN_STEPS, 1.75 * images**0.75)
