"""One step of training: the losses of its batches, their gradients, and the update."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from sffda.methods.base import Batch, Method
from sffda.training.optimization import Optimization


@dataclass(frozen=True)
class StepRecord:
    """A step's mean losses, and what the method noted in each of its batches. All of it is still on the device."""

    losses: dict[str, Tensor]
    notes: list[dict[str, Tensor]]

    def clone(self) -> Self:
        losses, *notes = ({name: each.clone() for name, each in part.items()} for part in (self.losses, *self.notes))
        return type(self)(losses, notes)


class Step:
    """`module` is the method as several processes share it."""

    def __init__(self, method: Method, module: nn.Module, optimization: Optimization, accelerator: Accelerator) -> None:
        self.method = method
        self.module = module
        self.optimization = optimization
        self.accelerator = accelerator
        self.progress: float | Tensor = torch.zeros((), device=method.model.device) if method.is_replayable else 0.0

    def advance(self, number: int, steps: int) -> None:
        """Set all that changes from step to step besides the batches. A replayed step reads it from tensors."""
        self.optimization.set_rates(number, steps)
        if isinstance(self.progress, Tensor):
            self.progress.fill_(number / steps)
        else:
            self.progress = number / steps

    def __call__(self, batches: list[Batch]) -> StepRecord:
        method = self.method
        means: dict[str, Tensor] = {}
        notes = []
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self.accelerator.no_sync(self.module):
                terms = self.module(batch)
                objective = method.objective(terms, self.progress) / len(batches)
                self.accelerator.backward(self.optimization.scaler.scale(objective))
            means = {name: term.detach() / len(batches) + means.get(name, 0) for name, term in terms.items()}
            notes.append({"rows": batch.rows, **method.observed})
            method.observed = {}
        self.optimization.update()
        return StepRecord(means, notes)

    def state(self) -> list[list[Tensor]]:
        """All that a step changes: the weights, the method's buffers, and the optimisers' own tensors."""
        return [self.optimization.weights, list(self.method.buffers()), self.optimization.moments()]
