"""One seed of one cell: run once, then read from its record."""

import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from sffda import distributed
from sffda.classifiers import SffdaForImageClassification
from sffda.config.settings import Settings
from sffda.errors import CollapseError
from sffda.files import read_json, write_atomically
from sffda.hardware import choose_hardware
from sffda.run.adapt import run

log = logging.getLogger(__name__)


def record_of(settings: Settings) -> Path:
    return Path(f"{settings.run.output}.json")


def measure(settings: Settings, uncaptioned: int, keep_weights: bool, before: Callable[[], None]) -> dict[str, Any]:
    """The run's `status`, the scores of the head that the papers report, its best epoch's, and its costs.

    `uncaptioned` is how many of the scored images have no caption. A run that diverged has only its status.
    """
    path = record_of(settings)
    if saved := distributed.run_on_main_process(lambda: path.exists() and read_json(path)):
        return saved
    before()
    log.info("Running %s.", path.stem)
    try:
        result = run(settings)
    except CollapseError as error:  # With `keep_collapsed`, only a model whose outputs are not finite raises it.
        log.warning("%s", error)
        record: dict[str, Any] = {"status": "diverged"}
    else:
        metrics = result.metrics
        heads = metrics["heads"] | metrics["left_out"]
        head = "student" if "student" in heads else "image-only"
        needs_captions = head == "student" and result.model.config.student_reads_captions
        record = {
            "status": "collapsed" if metrics["collapsed"] or metrics["left_out"] else "finished",
            "answered_by_teacher": uncaptioned if needs_captions else 0,
            "last": heads[head],
            "image-only": heads["image-only"],
            "best": metrics.get("best_epoch_oracle", {}).get(head, {}),
            "cost": {"minutes": metrics["seconds"] / 60, **metrics["cost"], **_inference_cost(result.model, settings)},
        }
    if distributed.is_main():
        write_atomically(path, json.dumps(record))
        for weights in () if keep_weights else path.with_suffix("").glob("*.safetensors"):
            weights.unlink()
    return record


@torch.no_grad()
def _inference_cost(model: SffdaForImageClassification, settings: Settings) -> dict[str, float]:
    """Of one image, with a caption as long as the first class's prompt if the model reads one."""
    size = model.config.image_size
    pixels = model.vision.preprocess.collate([model.vision.preprocess(Image.new("RGB", (size, size)))], model.device)
    inputs = pixels if isinstance(pixels, dict) else {"pixel_values": pixels}
    inputs |= {"input_ids": model.tokenize_prompts()[:1]} if model.reads_captions else {}
    timed = model.on_device(choose_hardware(settings.training.precision, settings.training.device))
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        timed(**inputs).logits.tolist()
        seconds.append(time.perf_counter() - start)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
        model(**inputs)  # The counter does not know oneDNN's own operations.
    return {"latency_ms": 1000 * median(seconds), "gflops": counter.get_total_flops() / 1e9}
