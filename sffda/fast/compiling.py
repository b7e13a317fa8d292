"""torch.compile for an encoder's blocks."""

from importlib.util import find_spec
from typing import Any

import torch

from sffda.encoders.base import Encoder
from sffda.fast.towers import FastEncoder, FastTextEncoder

BLOCK_STEPS_THAT_REPAY_COMPILING = 30_000
MAX_GRAPHS = 64  # Each tower, shape and set of frozen weights has its own.


def repays_compiling(encoder: Encoder, steps: int) -> bool:
    """Whether a run of this image encoder is a long one, on a GPU that Triton serves."""
    is_long = steps * len(encoder.blocks[encoder.split :]) >= BLOCK_STEPS_THAT_REPAY_COMPILING
    return encoder.device.type == "cuda" and is_long and find_spec("triton") is not None


def compiled(encoder: Encoder, strict: bool) -> Encoder:
    """With its block compiled for training, if it can be. Unless `strict`, a missing compiler is no error.

    The blocks are alike, so one graph serves them all and start-up is short.
    """
    if not isinstance(encoder, FastEncoder) or (isinstance(encoder, FastTextEncoder) and not encoder.static_shapes):
        return encoder
    eager = encoder.run_block
    block = torch.compile(eager, dynamic=False)

    def run_block(*inputs: Any) -> Any:
        if not torch.is_grad_enabled():  # Such passes are few, and of many shapes.
            return eager(*inputs)
        with torch._dynamo.config.patch(suppress_errors=not strict, recompile_limit=MAX_GRAPHS):
            return block(*inputs)

    return encoder.configured(run_block=run_block)
