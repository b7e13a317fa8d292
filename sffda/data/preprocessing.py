"""From a decoded image to a model's input, in two halves: a worker resizes it to bytes, and the device normalises."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from transformers import AutoImageProcessor

from sffda.hardware import to_device

type Sample = dict[str, np.ndarray]  # what a worker makes of one image
type Pixels = Tensor | dict[str, Tensor]  # a batch's pixel values or, for a model that takes more, all its inputs

BYTES = "bytes"  # A sample under this name is [height, width, 4] uint8: red, green, blue and Pillow's padding.

# These resize, crop the centre, rescale and normalise, and do nothing else.
_PLAIN_PROCESSORS = ("BitImageProcessor", "CLIPImageProcessor", "SiglipImageProcessor", "ViTImageProcessor")
_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


def load_image_processor(source: str | Path, **hub_options: Any) -> Any:
    """Left to choose, transformers would resize differently where torchvision is installed."""
    return AutoImageProcessor.from_pretrained(source, backend="pil", trust_remote_code=False, **hub_options)


class Preprocessor:
    """An image processor. A plain one's steps are taken here, several times faster and equal within rounding.

    Attributes:
        size: The side of the images that it makes.
    """

    def __init__(self, processor: Any, size: int | None = None) -> None:
        self.processor = processor
        self.is_plain = _is_plain(processor)
        self.size: int = size or processor(Image.new("RGB", (8, 8)), return_tensors="pt").pixel_values.shape[-1]

    @property
    def recipe(self) -> object:
        return type(self.processor).__name__, self.processor.to_json_string()

    def __call__(self, image: Image.Image) -> Sample:
        if not self.is_plain:
            return {name: values[0].numpy() for name, values in self.processor(image, return_tensors="pt").items()}
        processor = self.processor
        pixels = resize(image, _resized_shape(image, dict(processor.size)), _FILTERS[processor.resample])
        return {BYTES: _centre(pixels, dict(processor.crop_size)) if processor.do_center_crop else pixels}

    def collate(self, samples: list[Sample], device: torch.device) -> Pixels:
        return self.finish(default_collate(samples), device)

    def finish(self, batch: dict[str, Tensor], device: torch.device) -> Pixels:
        """The model's input, from stacked samples."""
        if BYTES in batch and not self.is_plain:
            return self.collate([self(Image.fromarray(each[..., :3])) for each in batch[BYTES].cpu().numpy()], device)
        batch = {name: to_device(values, device) for name, values in batch.items()}
        if BYTES in batch:
            return self._normalise(batch[BYTES][..., :3].permute(0, 3, 1, 2))
        return batch if len(batch) > 1 else batch["pixel_values"].float()

    def _normalise(self, colours: Tensor) -> Tensor:
        processor = self.processor
        pixels = colours.to(torch.float32, memory_format=torch.contiguous_format)
        if processor.do_rescale:
            pixels *= processor.rescale_factor
        if processor.do_normalize:
            mean, deviation = (tuple(np.ravel(each).tolist()) for each in (processor.image_mean, processor.image_std))
            pixels.sub_(_by_channel(mean, pixels.device)).div_(_by_channel(deviation, pixels.device))
        return pixels


def resize(image: Image.Image, shape: tuple[int, int], mode: str) -> np.ndarray:
    """Pillow's filter, in torch's vectorised form."""
    try:
        values = torch.from_dlpack(pyarrow.array(image).values)  # Pillow's own memory, without a copy
    except ValueError:  # A large image lies in several blocks.
        values = torch.from_numpy(np.array(image.convert("RGBX")))
    pixels = values.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    return F.interpolate(pixels, shape, mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()


def _is_plain(processor: Any) -> bool:
    if type(processor).__name__.removesuffix("Pil") not in _PLAIN_PROCESSORS or getattr(processor, "do_pad", False):
        return False
    size = dict(processor.size)
    crop = dict(processor.crop_size) if processor.do_center_crop else size
    if not (size.keys() in ({"shortest_edge"}, {"height", "width"}) and crop.keys() == {"height", "width"}):
        return False
    return bool(processor.do_resize) and processor.resample in _FILTERS and max(crop.values()) <= min(size.values())


def _resized_shape(image: Image.Image, size: dict[str, int]) -> tuple[int, int]:
    if "shortest_edge" not in size:
        return size["height"], size["width"]
    short = size["shortest_edge"]
    long = int(short * max(image.size) / min(image.size))
    return (long, short) if image.width <= image.height else (short, long)


def _centre(pixels: np.ndarray, crop: dict[str, int]) -> np.ndarray:
    top = (pixels.shape[0] - crop["height"]) // 2
    left = (pixels.shape[1] - crop["width"]) // 2
    return pixels[top : top + crop["height"], left : left + crop["width"]]


@lru_cache
def _by_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1)
