"""What training records."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sffda.errors import CollapseError


@dataclass
class History:
    """Plain data, so that it can be saved.

    Attributes:
        losses: Each step's named losses.
        observed: For each batch, its `step`, `epoch` and `rows`, and what the method noted in `observed`.
        answers: For each evaluated epoch, each head's class for every image.
        seconds: The time spent in steps.
    """

    losses: list[dict[str, float]] = field(default_factory=list)
    observed: list[dict[str, Any]] = field(default_factory=list)
    answers: dict[int, dict[str, list[int]]] = field(default_factory=dict)
    seconds: float = 0.0

    def read(self, losses: list[dict[str, Tensor]], observed: list[dict[str, Any]]) -> None:
        """Move some steps' tensors here from the device. That stalls a GPU, so it is not done at every step."""
        if not torch.stack([loss for step in losses for loss in step.values()]).isfinite().all():
            raise CollapseError("Training diverged: a loss is not finite. Lower --learning-rate.")
        for kept, pending in ((self.losses, losses), (self.observed, observed)):
            kept += [{name: _plain(value) for name, value in record.items()} for record in pending]
            pending.clear()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value
