"""The random views of training. A worker prepares an image once, and the device draws each view from that."""

import random
from collections.abc import Sequence
from math import sqrt

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sffda.config.training import Augmentation
from sffda.data.preprocessing import BYTES, Preprocessor, Sample, resize
from sffda.hardware import to_device

MIN_AREA = 0.5  # A pseudo-label is read from the crop itself, so the crop must still show the object.
MAX_ASPECT = 4 / 3
MIN_PATCHES = 49  # Too few no longer show the object, and a ViT-B/32 has no more to begin with.


class Stretch:
    """A preprocessor that gives any image as a square of bytes, for `augment`."""

    is_plain = True

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, image: Image.Image) -> Sample:
        return {BYTES: resize(image, (self.size, self.size), "bilinear")}


def before_augmentation(preprocess: Preprocessor, kind: Augmentation) -> Preprocessor | Stretch:
    """What a worker does to a training image. DSSG's `crop` takes 224 of 256 pixels."""
    if kind in ("crop", "resized-crop"):
        return Stretch(preprocess.size * 256 // 224)
    return preprocess if kind == "none" or preprocess.is_plain else Stretch(preprocess.size)


def augment(images: Tensor, kind: Augmentation, size: int, seeds: Sequence[str]) -> Tensor:
    """Flip half of the [B, height, width, 4] images and, for a crop, take `size` by `size` pixels of each at random."""
    if kind == "resized-crop":
        return _resized_crops(images, size, seeds)
    height, width = (size, size) if kind == "crop" else images.shape[1:3]
    draws = []
    for seed in seeds:
        rng = random.Random(seed)
        left, top = (rng.randint(0, images.shape[1] - size) if kind == "crop" else 0 for _ in range(2))
        draws.append((top, left, rng.random() < 0.5))
    tops, lefts, flips = to_device(torch.tensor(draws), images.device)[:, :, None].unbind(dim=1)
    across = torch.arange(width, device=images.device)
    rows = tops + torch.arange(height, device=images.device)
    columns = lefts + torch.where(flips > 0, width - 1 - across, across)
    return images[torch.arange(len(images), device=images.device)[:, None, None], rows[:, :, None], columns[:, None]]


def _resized_crops(images: Tensor, size: int, seeds: Sequence[str]) -> Tensor:
    boxes = to_device(torch.tensor([_random_box(random.Random(seed)) for seed in seeds]), images.device)
    grid = F.affine_grid(boxes, [len(images), 4, size, size], align_corners=False)
    crops = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    return crops.round().byte().permute(0, 2, 3, 1)


def _random_box(rng: random.Random) -> list[list[float]]:
    """The affine map from a crop to its image, both from -1 to 1. Half of them mirror."""
    side = sqrt(rng.uniform(MIN_AREA, 1))
    stretch = sqrt(MAX_ASPECT) ** rng.uniform(-1, 1)
    width = min(side * stretch, 1)
    height = min(side / stretch, 1)
    return [
        [rng.choice((width, -width)), 0, rng.uniform(-1, 1) * (1 - width)],
        [0, height, rng.uniform(-1, 1) * (1 - height)],
    ]


def kept_patches(patches: int, dropout: float) -> int:
    return min(patches, max(MIN_PATCHES, round((1 - dropout) * patches)))


def kept_tokens(patches: range, count: int, seeds: Sequence[str]) -> Tensor:
    """PatchDropout (Liu et al., 2023): for each seed, the tokens before `patches` and a random `count` of those."""
    return torch.tensor([[*range(patches.start), *random.Random(seed).sample(patches, count)] for seed in seeds])
