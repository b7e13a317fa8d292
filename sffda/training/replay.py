"""A step of fixed shape as one CUDA graph. Launching its thousands of kernels one by one takes longer than they run."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sffda.errors import first_line
from sffda.fast import cuda
from sffda.methods.base import Batch
from sffda.training.step import Step, StepRecord

log = logging.getLogger(__name__)

WARM_UP_STEPS = 3  # They compile the blocks, and make the optimisers' state and cuBLAS's workspaces.
TOLERANCE = 0.05  # The same kernels may sum in another order, in 16 bits.

type State = list[list[Tensor]]


class ReplayedStep:
    """A `Step` that is captured once it is warm, and replayed from then on if its first replay equals an eager step."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.taken = 0
        self.graph: cuda.Graph[StepRecord] | None = None
        self.inputs: list[Batch] = []

    def __call__(self, batches: list[Batch]) -> StepRecord:
        self.taken += 1
        if self.taken <= WARM_UP_STEPS:
            return cuda.on_side_stream(partial(self.step, batches))
        if self.taken == WARM_UP_STEPS + 1:
            return self._capture(batches)
        if self.graph is None:
            return self.step(batches)
        for static, batch in zip(self.inputs, batches, strict=True):
            for name, tensor in _tensors(batch).items():
                getattr(static, name).copy_(tensor)
        return self.graph.replay().clone()

    def _capture(self, batches: list[Batch]) -> StepRecord:
        """Take this step eagerly, and then again from the same state by the graph."""
        self.inputs = [
            replace(batch, **{name: each.clone() for name, each in _tensors(batch).items()}) for batch in batches
        ]
        state = self.step.state()
        device = batches[0].rows.device
        spare = cuda.room_for(2 * sum(tensor.nbytes for group in state for tensor in group), device)
        before = _copy(state, spare)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            expected = cuda.on_side_stream(partial(self.step, batches))
        after = _copy(state, spare)
        try:
            graph = cuda.Graph(partial(self.step, self.inputs))
            _load(state, before)
            record = graph.replay()
            if not _same_losses(record, expected) or not all(map(_same_change, before, after, state, strict=True)):
                raise RuntimeError("its first replay differs from an eager step")
            self.graph = graph
        except RuntimeError as error:
            log.warning("Training without a CUDA graph, and so more slowly: %s.", first_line(error).rstrip("."))
            self.step.method.zero_grad()
        _load(state, after)
        return expected


def _tensors(batch: Batch) -> dict[str, Tensor]:
    return {name: value for name, value in vars(batch).items() if value is not None}


def _copy(state: State, device: torch.device) -> State:
    return [[tensor.detach().to(device, copy=True) for tensor in group] for group in state]


@torch.no_grad()
def _load(state: State, values: State) -> None:
    for group, saved in zip(state, values, strict=True):
        for tensor, value in zip(group, saved, strict=True):
            tensor.copy_(value)


def _same_losses(record: StepRecord, expected: StepRecord) -> bool:
    return all(loss.isclose(expected.losses[name], TOLERANCE, 1e-4) for name, loss in record.losses.items())


def _same_change(before: list[Tensor], expected: list[Tensor], found: list[Tensor]) -> bool:
    """As a whole, since the gradient of some tensors is nothing but rounding."""
    return _squared_distance(found, expected) <= TOLERANCE**2 * _squared_distance(before, expected)


@torch.no_grad()
def _squared_distance(first: list[Tensor], second: list[Tensor]) -> float:
    differences = (one.to(other.device) - other for one, other in zip(first, second, strict=True))
    return float(sum(difference.float().square().sum() for difference in differences))
