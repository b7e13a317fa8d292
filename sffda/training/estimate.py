"""The time, disk and memory that a run will take, from a count of its operations."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from sffda import distributed
from sffda.classifiers import SffdaForImageClassification
from sffda.config.training import TrainingArguments
from sffda.data.augmentation import kept_patches
from sffda.data.target import KEY
from sffda.encoders.base import Encoder, count_parameters
from sffda.errors import UserError
from sffda.features.encoding import Embedder, PrefixCache
from sffda.features.streams import ImageStream
from sffda.hardware import matrix_rate
from sffda.training.freezing import encoder_parameters
from sffda.training.schedule import Schedule

LESS_MEMORY = "Add --activation-checkpointing, or lower --batch-size."
EFFICIENCY = 0.6  # the share of the plain matrix rate that a transformer reaches
OPERATIONS_PER_ACTIVATION = 2000  # More than any block does for each number that it keeps, so memory is underestimated.


@dataclass(frozen=True)
class Estimate:
    seconds: float
    cache_bytes: int
    output_bytes: int
    memory_bytes: int

    def __str__(self) -> str:
        sizes = f"{self.cache_bytes / 1e9:.2f} GB of cache and {self.output_bytes / 1e9:.2f} GB of output"
        return f"{duration(self.seconds)}, {sizes}"

    def require_room(self, cache: Path, output: Path | None) -> None:
        if self.memory_bytes > psutil.virtual_memory().total:  # The system would kill the process without a word.
            raise UserError(f"A step needs over {self.memory_bytes / 1e9:.0f} GB of memory. {LESS_MEMORY}")
        shared = output is not None and output.stat().st_dev == cache.stat().st_dev
        needs = [(cache, self.cache_bytes + shared * self.output_bytes, "point SFFDA_CACHE at another disk")]
        needs += [(output, self.output_bytes, "choose another --output")] if output else []
        for folder, needed, fix in needs:
            if needed > (free := shutil.disk_usage(folder).free):
                raise UserError(
                    f"{folder} needs {needed / 1e9:.1f} GB and has {free / 1e9:.1f} GB. Free space, or {fix}."
                )


def duration(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 1:
        return "under a minute"
    return f"about {minutes:.0f} min" if minutes < 120 else f"about {minutes / 60:.1f} h"


def estimate(
    model: SffdaForImageClassification,
    images: ImageStream,
    captions: list[str],
    args: TrainingArguments | None,
    others: int = 0,
    second: Encoder | None = None,
) -> Estimate:
    """For a run that trains on `captions` with `args`, or only encodes, and then classifies `others` images.

    Those of `images` that are in the cache cost nothing, which shows only if they have been hashed.
    """
    vision = model.vision
    text = model.text
    count = new_images = len(images.dataset)
    if KEY in images.dataset.column_names:
        cached = PrefixCache(vision) if vision.prefix_size() else Embedder(vision).cache
        new_images = sum(key not in cached for key in set(images.keys))
    texts = len(set(captions))
    one_pass = sum(tower.operations() for tower in model.image_encoders.values())
    operations = (new_images + others) * one_pass + texts * text.operations()
    operations += new_images * second.operations() if second else 0
    cache = new_images * _cached_bytes(vision) + texts * _cached_bytes(text)
    unsaved = 0 if args and captions else sum(map(count_parameters, text.modules))
    output = 4 * (count_parameters(model) - unsaved)
    memory = 0
    if args and args.epochs:
        schedule = Schedule(len(captions) or count, args.epochs, args, args.max_steps)
        # A method that trains another tower than the backbone's sends gradients through all of both, to the pixels.
        towers = [*model.image_encoders.values(), *([text] if captions else [])]
        tail = sum(tower.operations(tower.split if len(model.image_encoders) == 1 else None) for tower in towers)
        prefix = (
            0
            if args.augmentation == "none" and vision.prefix_size()
            else vision.operations() - vision.operations(vision.split)
        )
        batches = schedule.steps * schedule.batches_per_step
        patches = len(vision.patch_tokens)
        dropout = 1 - kept_patches(patches, args.patch_dropout or 0) / patches if patches else 0
        dropped = dropout * vision.operations(vision.split)
        operations += batches * schedule.batch_size * (3 * (tail - round(dropped)) + prefix) + (count + others) * tail
        output += (
            0 if args.train == "lora" else 12 * sum(map(torch.numel, encoder_parameters(model)))
        )  # to continue from
        if vision.device.type == "cpu" and not args.activation_checkpointing:
            memory = schedule.batch_size * tail * vision.dtype.itemsize // OPERATIONS_PER_ACTIVATION
    seconds = operations / (EFFICIENCY * matrix_rate(vision.device, vision.dtype) * distributed.count())
    return Estimate(seconds, cache, output, memory // distributed.count())


def _cached_bytes(encoder: Encoder) -> int:
    return 4096 + encoder.prefix_size() * encoder.dtype.itemsize
