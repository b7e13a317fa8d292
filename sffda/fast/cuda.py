"""The calls that only CUDA has: graphs, and a second stream."""

from collections.abc import Callable
from functools import cache

import torch


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Graph[T]:
    """The kernels that a function launches, recorded and not run. Each replay fills the tensors that it returned."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # The loader's thread pins memory.
            self.result = function()

    def replay(self) -> T:
        self.graph.replay()
        return self.result


def on_side_stream[T](function: Callable[[], T]) -> T:
    """What will be captured must first have run off the default stream."""
    return _on_stream(_stream("warm-up", torch.cuda.current_device()), function, lambda: None)[0]


def overlapped[Tensors: tuple[torch.Tensor | None, ...], U](
    first: Callable[[], Tensors], second: Callable[[], U], enabled: bool
) -> tuple[Tensors, U]:
    """Both results. If `enabled`, the first is computed on a stream of its own, in the gaps that the second leaves."""
    if not enabled:
        return first(), second()
    tensors, other = _on_stream(_stream("overlap", torch.cuda.current_device()), first, second)
    for tensor in tensors:
        if tensor is not None:  # or its stream could reuse its memory while this one still reads it
            tensor.record_stream(torch.cuda.current_stream())
    return tensors, other


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def room_for(size: int, device: torch.device) -> torch.device:
    """The device if it has so many bytes to spare, else the host."""
    return device if device.type == "cuda" and 2 * size < torch.cuda.mem_get_info(device)[0] else torch.device("cpu")


def _on_stream[T, U](stream: torch.cuda.Stream, first: Callable[[], T], meanwhile: Callable[[], U]) -> tuple[T, U]:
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
