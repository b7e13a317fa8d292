"""The calls that only CUDA has: graphs, and a second stream."""

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch

T = TypeVar("T")
U = TypeVar("U")


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Graph(Generic[T]):
    """The kernels that a function launches, recorded and not run. Each replay fills the tensors that it returned."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # The loader's thread pins memory.
            self.result = function()

    def replay(self) -> T:
        self.graph.replay()
        return self.result


def on_side_stream(function: Callable[[], T]) -> T:
    """What will be captured must first have run off the default stream."""
    return _on_stream(_stream("warm-up", torch.cuda.current_device()), function, lambda: None)[0]


def overlapped(first: Callable[[], T], second: Callable[[], U], device: torch.device) -> tuple[T, U]:
    """Both results. On CUDA the first is computed on a stream of its own, in the gaps that the second leaves."""
    if device.type != "cuda":
        return first(), second()
    return _on_stream(_stream("overlap", torch.cuda.current_device()), first, second)


def _on_stream(stream: torch.cuda.Stream, first: Callable[[], T], meanwhile: Callable[[], U]) -> tuple[T, U]:
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        result = first()
    other = meanwhile()
    current.wait_stream(stream)
    return result, other


@cache
def _stream(purpose: str, device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
