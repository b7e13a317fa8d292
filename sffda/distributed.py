"""Sharing work between the processes of `accelerate launch`. With one process, each function does the plain thing."""

import atexit
import gc
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor

PATIENCE = timedelta(days=7)  # for another process, which may be solving, saving or pushing


def state() -> PartialState:
    # Without an accelerator, Accelerate joins the other processes only if it is told that this is the CPU.
    joined = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available())
    if joined.backend == "gloo":
        _leave_at_exit()
    return joined


@cache
def _leave_at_exit() -> None:
    """A thread of gloo's that frees its last tensors while Python shuts down would abort the process."""

    @atexit.register
    def leave() -> None:
        _patient_group.cache_clear()
        gc.collect()  # A finished trainer still holds the group, whose threads end only with it.
        if dist.is_initialized():
            dist.destroy_process_group()


@cache
def _patient_group() -> Any:
    """All processes. Their own group gives up after ten minutes on CUDA, and the caller may have made it."""
    return dist.new_group(timeout=PATIENCE)


def is_main() -> bool:
    return state().is_main_process


def count() -> int:
    return state().num_processes


def share[T](items: Sequence[T]) -> Sequence[T]:
    """This process's part of `items`. The parts, in the order of the processes, make up the whole."""
    return items[_span(len(items), state().process_index)]


def gathered[T](part: T) -> list[T]:
    """Each process's `part`, in their order."""
    parts = [part] * count()
    if count() > 1:
        dist.all_gather_object(parts, part, _patient_group())
    return parts


def merged[T](part: dict[Any, T]) -> dict[Any, T]:
    """The union of all processes' dictionaries."""
    return {key: value for each in gathered(part) for key, value in each.items()}


def run_on_main_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """The main process's result or exception, for all. Machines that round differently must not decide differently."""
    if count() == 1:
        return function(*arguments)
    group = _patient_group()  # Making it needs every process.
    outcome: list[Any] = [None, None]
    try:
        outcome[0] = function(*arguments) if is_main() else None
    except Exception as error:
        outcome[1] = error
    dist.broadcast_object_list(outcome, 0, group)
    result, failure = outcome
    if failure:
        raise failure
    return result


def gather(part: Tensor, total: int) -> Tensor:
    """The `total` rows of which `part` is this process's `share`, with gradient.

    Every process must go on to compute the same loss from the result.
    """
    return part if len(part) == total else _Gather.apply(part, total)


def _span(total: int, process: int) -> slice:
    return slice(total * process // count(), total * (process + 1) // count())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, total: int) -> Tensor:
        context.span = _span(total, state().process_index)
        whole = part.new_zeros(total, *part.shape[1:])
        whole[context.span] = part
        dist.all_reduce(whole)  # A sum takes parts of unequal size, which all_gather does not.
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The processes' gradients are then averaged, but these are parts of one sum.
        return gradient[context.span] * count(), None
