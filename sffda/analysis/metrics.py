"""Scores against labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sffda.analysis.predictions import Predictions


def calibration_error(scores: Tensor, correct: Tensor, bins: int = 15) -> float:
    """The expected gap between confidence and accuracy, over bins of equal width."""
    gaps = torch.bincount((scores * bins).long().clamp(max=bins - 1), weights=scores - correct.float())
    return float(gaps.abs().sum() / len(scores))


def score(predictions: Predictions, labels: Sequence[int | None], class_names: Sequence[str]) -> dict[str, Any]:
    """Accuracies and calibration error in percent, over the images that have a label."""
    rows = [row for row, label in enumerate(labels) if label is not None]
    if not rows:
        return {}
    from sffda.analysis.accuracy import compute  # slow to import, and most runs have no labels

    truth, answers = torch.tensor([labels[row] for row in rows]), predictions.labels[rows]
    shares = compute(answers.tolist(), truth.tolist())
    by_class = {name: shares.pop(name) for name in list(shares) if name.startswith("class_")}
    shares["calibration_error"] = calibration_error(predictions.scores[rows], answers == truth)
    return {name: percent(share) for name, share in shares.items()} | {
        name: {class_names[index]: percent(share) for index, share in each.items()} for name, each in by_class.items()
    }


def percent(share: Tensor | float) -> float:
    return round(100 * float(share), 2)
