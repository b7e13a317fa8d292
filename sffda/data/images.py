"""From a stored image to the pixels that a person would see."""

import io
import random
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

EXTENSIONS = frozenset(
    (".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
)


Augmentation = Literal["none", "flip", "crop"]
StoredImage = dict[str, Any]  # An undecoded cell of a `datasets.Image` column: "path" and "bytes".


class UnreadableImage(Exception):
    """The file is missing, empty, cut short, too large or not an image."""


def digest(image: StoredImage) -> str:
    """A hash of the file's content."""
    return xxhash.xxh3_128_hexdigest(_content(image))


def decode(image: StoredImage, size: int) -> Image.Image:
    """The upright RGB image, for a model that will shrink it to `size`."""
    content = _content(image)
    try:
        opened = Image.open(io.BytesIO(content))
        # JPEG can decode at a half, a quarter or an eighth. Three times the final size leaves no visible trace.
        opened.draft(None, (3 * size, 3 * size))
        ImageOps.exif_transpose(opened, in_place=True)
        return as_viewed(opened)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image" if content else "an empty file") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UnreadableImage(str(error)) from None


def as_viewed(image: Image.Image) -> Image.Image:
    """RGB, with deep greys scaled, not clipped, and with white behind transparency."""
    if image.mode.startswith("I") or image.mode == "F":
        white = 1.0 if image.mode == "F" else 65535
        image = Image.fromarray((np.asarray(image) * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def augment(image: Image.Image, kind: Augmentation, size: int, rng: random.Random) -> Image.Image:
    """The paper's training view: `crop` takes 224 of 256 pixels at random, and both kinds flip half the images."""
    if kind == "crop":
        larger = size * 256 // 224
        left, top = rng.randint(0, larger - size), rng.randint(0, larger - size)
        image = image.resize((larger, larger), Image.Resampling.BILINEAR).crop((left, top, left + size, top + size))
    return ImageOps.mirror(image) if kind != "none" and rng.random() < 0.5 else image


def _content(image: StoredImage | None) -> bytes:
    if image is None:
        raise UnreadableImage("an empty cell")
    try:
        return image["bytes"] if image["bytes"] is not None else Path(image["path"]).read_bytes()
    except OSError as error:
        raise UnreadableImage(error.strerror) from None
