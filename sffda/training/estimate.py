"""The time and disk that a run will take, from a count of its operations."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from sffda.errors import UserError
from sffda.models import SffdaForImageClassification
from sffda.models.towers import Tower
from sffda.training.arguments import TrainingArguments
from sffda.training.hardware import matrix_rate
from sffda.training.streams import ImageStream
from sffda.training.trainer import Schedule

EFFICIENCY = 0.6  # the share of the plain matrix rate that a transformer reaches


@dataclass(frozen=True)
class Estimate:
    seconds: float
    cache_bytes: int
    output_bytes: int

    def __str__(self) -> str:
        minutes = self.seconds / 60
        time = (
            "under a minute"
            if minutes < 1
            else f"about {minutes:.0f} min"
            if minutes < 120
            else f"about {minutes / 60:.1f} h"
        )
        return f"{time}, {self.cache_bytes / 1e9:.2f} GB of cache and {self.output_bytes / 1e9:.2f} GB of output"

    def require_disk(self, cache: Path, output: Path | None) -> None:
        shared = output is not None and output.stat().st_dev == cache.stat().st_dev
        needs = [(cache, self.cache_bytes + shared * self.output_bytes, "point SFFDA_CACHE at another disk")]
        needs += [(output, self.output_bytes, "choose another --output")] if output else []
        for folder, needed, fix in needs:
            if needed > (free := shutil.disk_usage(folder).free):
                raise UserError(
                    f"{folder} needs {needed / 1e9:.1f} GB and has {free / 1e9:.1f} GB. Free space, or {fix}."
                )


def estimate(
    model: SffdaForImageClassification,
    images: ImageStream,
    captions: list[str],
    args: TrainingArguments | None,
    others: int = 0,
) -> Estimate:
    """For a run that trains on `captions` with `args`, or only encodes, and then classifies `others` images.

    Those of `images` that are in the cache cost nothing.
    """
    vision, text = model.vision, model.text
    shelf = images.embedding_shelf() if vision.split is None else images.stems
    new_images, texts = sum(key not in shelf for key in set(images.keys)), len(set(captions))
    operations = (new_images + others) * _forward(vision) + texts * _forward(text)
    cache = new_images * _cached_bytes(vision) + texts * _cached_bytes(text)
    if args and args.epochs and captions:
        schedule = Schedule(len(captions), args.epochs, args, args.max_steps)
        tail = _forward(vision, vision.split) + _forward(text, text.split)
        stem = 0 if args.augmentation == "none" else _forward(vision) - _forward(vision, vision.split)
        operations += schedule.steps * schedule.batch_size * (3 * tail + stem) + (len(images.keys) + others) * tail
    seconds = operations / (EFFICIENCY * matrix_rate(vision.device, vision.dtype))
    return Estimate(seconds, cache, 4 * _size([model]))


def _size(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _forward(tower: Tower, start: int | None = None) -> int:
    return 2 * tower.length * _size(tower.blocks[start:])


def _cached_bytes(tower: Tower) -> int:
    width = tower.transformer.config.hidden_size
    return 4096 + (0 if tower.split is None else tower.length * width * tower.dtype.itemsize)
