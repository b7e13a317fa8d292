"""An export's speed on the CPU, side by side with that of the model's own encoders."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from sffda.classifiers import SffdaForImageClassification
from sffda.data.sources import load_target
from sffda.encoders.base import Encoder
from sffda.exports.base import BATCH_SIZE, Exported, Pixels, pixel_batches
from sffda.hardware import Hardware, choose_precision

ROUNDS = 3


def measure_speed(
    model: SffdaForImageClassification, exported: Exported, clock: Callable[[], float] = time.perf_counter
) -> dict[str, Any]:
    """Its `images_per_second`, and its `speedup` over the model in fp32 and in any faster precision of this CPU."""
    cpu = torch.device("cpu")
    pixels = _grey_batch(model.vision)
    runs: dict[str, Callable[[], object]] = {"export": partial(exported.logits, _grey_batch(exported.encoder))}
    for precision in dict.fromkeys(["fp32", choose_precision(cpu)]):
        runs[precision] = partial(_encode, model.on_device(Hardware(cpu, precision)), pixels)
    # They take turns, so that other work slows all alike. The best round is the one after any warming up.
    rounds = [{name: _seconds(run, clock) for name, run in runs.items()} for _ in range(ROUNDS)]
    best = {name: min(each[name] for each in rounds) for name in runs}
    seconds = best.pop("export")
    return {
        "images_per_second": round(BATCH_SIZE / seconds, 1),
        "speedup": {precision: round(own / seconds, 2) for precision, own in best.items()},
    }


def _grey_batch(encoder: Encoder) -> Pixels:
    """An encoder takes as long on any image, so no DATA is needed."""
    grey = load_target([Image.new("RGB", (64, 64), "grey")])
    return next(pixel_batches(encoder, grey.select([0] * BATCH_SIZE)))


def _encode(model: SffdaForImageClassification, pixels: Pixels) -> list[Tensor]:
    inputs = pixels if len(pixels) > 1 else pixels["pixel_values"]
    return [encoder.encode(inputs) for encoder in model.image_encoders.values()]


def _seconds(run: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    run()
    return clock() - start
