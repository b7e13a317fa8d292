"""The device, and the precision that suits it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from accelerate import PartialState

from sffda.errors import UserError
from sffda.models import SffdaForImageClassification
from sffda.models.towers import Tower
from sffda.training.arguments import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BLOCK_STEPS_THAT_REPAY_COMPILING = 30_000


def choose_device() -> torch.device:
    """The one that Accelerate gives this process."""
    state = PartialState()
    if state.num_processes > 1:
        raise UserError("sffda runs in one process. Launch it with --num_processes 1.")
    return state.device


def choose_precision(device: torch.device, asked: Precision = "auto") -> str:
    """`asked`, else that of `accelerate launch --mixed_precision`, else the fastest that the device has."""
    for choice in (asked, os.environ.get("ACCELERATE_MIXED_PRECISION")):
        if choice in DTYPES:
            return choice
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions bf16 is emulated, at a fraction of fp32's speed.
    native = device.type == "cpu" and any(
        torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16")
    )
    return "bf16" if native else "fp32"


@contextmanager
def placed(model: SffdaForImageClassification, precision: Precision = "auto") -> Iterator[str]:
    """Move the model to this process's device, and set its towers' precision for a while. Yields that precision."""
    device = choose_device()
    chosen = choose_precision(device, precision)
    model.to(device, torch.float32)
    with configured(model.vision, DTYPES[chosen]), configured(model.text, DTYPES[chosen]):
        yield chosen


@contextmanager
def configured(tower: Tower, dtype: torch.dtype) -> Iterator[None]:
    """Give a tower a precision and no stem. Afterwards it has the precision and the split that it had before."""
    before = tower.split, tower.dtype
    tower.split, tower.dtype = None, dtype
    try:
        yield
    finally:
        tower.split, tower.dtype = before


@contextmanager
def compiled(tower: Tower, asked: bool | None, block_steps: int) -> Iterator[None]:
    """Compile the tower's block for a while: if `asked`, or by default for a long run on a GPU that Triton serves.

    The blocks are alike, so one graph serves them all and start-up is short. `block_steps` is blocks times steps.
    """
    repays = tower.device.type == "cuda" and block_steps >= BLOCK_STEPS_THAT_REPAY_COMPILING and find_spec("triton")
    if not (repays if asked is None else asked):
        yield
        return
    plain, tower.run_block = tower.run_block, torch.compile(tower.run_block)
    try:
        with torch._dynamo.config.patch(suppress_errors=asked is None):  # Unasked, a missing compiler is no error.
            yield
    finally:
        tower.run_block = plain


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
