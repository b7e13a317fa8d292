"""The device, and the precision that suits it."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import psutil
import torch
from torch import Tensor

from sffda import distributed
from sffda.errors import UserError, first_line

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|out of memory|bad_alloc")


@dataclass(frozen=True)
class Hardware:
    """Where a model runs, and the precision of its matrix products."""

    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def choose_hardware(precision: str = "auto", device: str | None = None) -> Hardware:
    chosen = choose_device(device)
    return Hardware(chosen, choose_precision(chosen, precision))


def choose_device(name: str | None = None) -> torch.device:
    """The one that is named, else this process's own."""
    own = distributed.state().device
    if name is None or name == own.type:
        return own
    if distributed.count() > 1:
        raise UserError("With several processes, each has its own device. Leave out --device.")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"Cannot use the device {name!r}: {first_line(error)[:120]}. Try --device cpu.") from None


def choose_precision(device: torch.device, precision: str = "auto") -> str:
    """`precision`, else that of `accelerate launch --mixed_precision`, else the fastest that the device has."""
    for choice in (precision, os.environ.get("ACCELERATE_MIXED_PRECISION")):
        if choice in DTYPES:
            return choice
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions bf16 is emulated, at a fraction of fp32's speed.
    native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16" if device.type == "cpu" and native else "fp32"


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA copies without waiting. On MPS such a copy may read memory that has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def short_of_memory(fix: str) -> Iterator[None]:
    """Turn a failed allocation into one line that ends with `fix`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an exception of its own.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        raise UserError(f"Out of memory. {fix}") from error


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.utils.deterministic.fill_uninitialized_memory = filled  # type: ignore[attr-defined]


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on a GPU, or else in the host's memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The floating-point operations a second that the device reaches on products of a transformer's shape."""
    rows = 1568 if device.type == "cpu" else 12544
    inputs, weight = (torch.ones(size, 768, device=device, dtype=dtype) for size in (rows, 3072))
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * rows * weight.numel() / min(seconds)
