"""Worker processes, which keep reading and decoding out of the way of the process that feeds a GPU."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from sffda.errors import UserError

MAX_WORKERS = 24
TASKS_A_WORKER = 2  # in flight
TASKS_THAT_REPAY_FORKING = 8
TASKS_THAT_REPAY_SPAWNING = 200  # Each new process imports torch.


def worker_count(tasks: int, needed: bool) -> int:
    """`SFFDA_WORKERS`, or else all but one of this process's share of the cores, if workers are `needed`."""
    if multiprocessing.current_process().daemon:  # It may have no children.
        return 0
    if asked := os.environ.get("SFFDA_WORKERS"):
        if not asked.isdecimal():
            raise UserError("SFFDA_WORKERS is not a number of processes. Set it to one such as 8, or to 0 for none.")
        return min(int(asked), tasks)
    if not needed or tasks < (TASKS_THAT_REPAY_FORKING if _start_method() == "fork" else TASKS_THAT_REPAY_SPAWNING):
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spare = cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return max(min(spare, tasks // TASKS_A_WORKER, MAX_WORKERS), 0)


def fits_shared_memory(workers: int, result_bytes: int) -> bool:
    """Whether all results in flight do. A container may have 64 MB of it, and kills a worker that takes more."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with suppress(FileNotFoundError):
        return 2 * processes * (TASKS_A_WORKER * workers + 2) * result_bytes < shutil.disk_usage("/dev/shm").free
    return True


def in_workers[T, U](
    function: Callable[[T], U], tasks: Iterable[T], workers: int, pin_memory: bool = False
) -> Iterator[U]:
    """`map`, with the results made ahead by `workers` processes. Tensors in them come through shared memory."""
    if not workers:
        yield from map(function, tasks)
        return
    loader = DataLoader(
        _Tasks(function),
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        multiprocessing_context=_start_method(),
        generator=torch.Generator(),  # or it would draw from the run's own
        prefetch_factor=TASKS_A_WORKER,
    )
    for result in _started(loader):
        if isinstance(result, UserError):
            raise result
        yield result


def _start_method() -> str:
    """Linux's default, a fork server, imports torch anew. Any progress bar selects it, so it is nobody's choice."""
    wants_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not wants_spawn else "spawn"


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    """A spawned worker would run the user's script again, unless that has a guard. Ours need nothing from it."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        return iter(loader)
    finally:
        sys.modules["__main__"] = script


class _Tasks(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, task: Any) -> Any:
        try:
            return self.function(task)
        except UserError as error:  # The DataLoader would put a traceback into its message.
            return error


def _unchanged[T](result: T) -> T:
    return result
