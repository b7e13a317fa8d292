"""What every export format returns, and what they share."""

import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from sffda.data.target import Target
from sffda.encoders.base import Encoder
from sffda.features.extraction import image_stream
from sffda.models import image_processing

BATCH_SIZE = 8
type Pixels = dict[str, Tensor]  # a processor's output

_PIXELS = """from transformers import AutoImageProcessor

path = "path/to/this/model"
processor = AutoImageProcessor.from_pretrained(path, backend="pil")
pixels = processor(as_viewed(Image.open("photo.jpg"), {size}), return_tensors="np")
"""


@dataclass(frozen=True)
class Exported:
    """An export, loaded from its files.

    Attributes:
        encoder: One that prepares images as the export expects them.
        usage: Python that runs it, for the card.
        left_out: What the model has and this form lacks.
        missing_classes: The classes that it never answers.
    """

    logits: Callable[[Pixels], Tensor]
    encoder: Encoder
    usage: str
    left_out: list[str]
    missing_classes: list[str] = field(default_factory=list)


def usage_with_pixels(code: str, image_size: int) -> str:
    """`code`, after the very functions with which `predict` reads an image."""
    reading = inspect.getsource(image_processing).partition("\n\n")[2]
    return f"{reading}\n\n{_PIXELS.format(size=image_size)}\n{code}"


def pixel_batches(encoder: Encoder, target: Target, size: int = BATCH_SIZE) -> Iterator[Pixels]:
    """The target's images as the encoder takes them, on the host."""
    stream = image_stream(encoder, target.dataset)
    rows = list(range(len(target)))
    for start in range(0, len(rows), size):
        loaded = stream.load(rows[start : start + size])
        batch = loaded if isinstance(loaded, dict) else {"pixel_values": loaded}
        yield {name: values.cpu() for name, values in batch.items()}


def megabytes(folder: Path) -> float:
    return round(sum(file.stat().st_size for file in folder.iterdir()) / 1e6, 2)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
