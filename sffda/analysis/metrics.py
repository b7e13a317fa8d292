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
    truth = torch.tensor([labels[row] for row in rows])
    correct = predictions.labels[rows] == truth
    sizes = torch.bincount(truth)
    recalls = torch.bincount(truth, weights=correct.float()) / sizes
    present = sizes.nonzero().flatten().tolist()
    return {
        "accuracy": _percent(correct.float().mean()),
        "mean_class_accuracy": _percent(recalls[present].mean()),
        "calibration_error": _percent(calibration_error(predictions.scores[rows], correct)),
        "class_accuracy": {class_names[index]: _percent(recalls[index]) for index in present},
    }


def _percent(share: Tensor | float) -> float:
    return round(100 * float(share), 2)
