"""From a stored image to the pixels that a person would see."""

import io
import random
from pathlib import Path
from typing import Any, Literal

import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from sffda.models.viewing import as_viewed

MAX_PIXELS = 178_000_000  # Pillow refuses little more.
EXTENSIONS = frozenset(
    (".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
)


Augmentation = Literal["none", "flip", "crop"]
StoredImage = dict[str, Any]  # An undecoded cell of a `datasets.Image` column: "path" and "bytes".


class UnreadableImage(Exception):
    """The file is missing, empty, cut short, too large or not an image."""


def digest(image: StoredImage) -> str | None:
    """A hash of the file's content, if it can be read."""
    try:
        return xxhash.xxh3_128_hexdigest(content(image))
    except UnreadableImage:
        return None


def decode(image: StoredImage, size: int, key: str | None = None) -> Image.Image:
    """The image as a viewer shows it, for a model that will shrink it to `size`. `key` is its earlier `digest`."""
    stored = content(image)
    if key and key != xxhash.xxh3_128_hexdigest(stored):
        raise UnreadableImage("it changed during the run")
    try:
        opened = Image.open(io.BytesIO(stored))
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return as_viewed(opened, size)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image" if stored else "an empty file") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it has more than {MAX_PIXELS // 10**6} million pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadableImage(str(error).strip()) from None


def augment(image: Image.Image, kind: Augmentation, size: int, rng: random.Random) -> Image.Image:
    """The paper's training view: `crop` takes 224 of 256 pixels at random, and both kinds flip half the images."""
    if kind == "crop":
        larger = size * 256 // 224
        left, top = rng.randint(0, larger - size), rng.randint(0, larger - size)
        image = image.resize((larger, larger), Image.Resampling.BILINEAR).crop((left, top, left + size, top + size))
    return ImageOps.mirror(image) if kind != "none" and rng.random() < 0.5 else image


def content(image: StoredImage | None) -> bytes:
    if image is None:
        raise UnreadableImage("an empty cell")
    try:
        return image["bytes"] if image["bytes"] is not None else Path(image["path"]).read_bytes()
    except OSError as error:
        raise UnreadableImage(error.strerror) from None
