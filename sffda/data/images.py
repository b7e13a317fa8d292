"""From a stored image to the pixels that a person would see."""

import io
import threading
import warnings
from contextlib import nullcontext
from pathlib import Path

from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from sffda.data.storage import StoredImage, UnreadableImage, content
from sffda.errors import first_line
from sffda.models.image_processing import as_viewed

MAX_PIXELS = 178_000_000  # Pillow refuses little more.
MAX_PIXELS_BY_FORMAT = {
    "JPEG": 250_000_000,  # Phones make 200 million, and a JPEG is decoded at a fraction of its size.
    **dict.fromkeys(("AVIF", "BMP", "HEIF", "JPEG2000", "PPM", "TIFF", "WEBP"), 70_000_000),  # held several times over
}
MANY_PIXELS = 60_000_000  # Such images are decoded one at a time.
MAX_ASPECT = 1000  # CLIP's processor scales the short side up.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM", "HEIF")
_SUFFIXES = ".avif .bmp .gif .heic .heif .hif .jfif .jp2 .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp"
EXTENSIONS = frozenset(_SUFFIXES.split())

_ONE_LARGE_IMAGE = threading.Lock()
_PILLOWS_LIMIT = threading.Lock()


def decode(image: StoredImage, size: int, key: str | None = None) -> Image.Image:
    """The image as a viewer shows it, for a model that will shrink it to `size`. `key` is its earlier hash."""
    stored = content(image, key)
    try:
        opened = open_image(stored)
        with _ONE_LARGE_IMAGE if opened.width * opened.height > MANY_PIXELS else nullcontext():
            return as_viewed(opened, size)
    except UnidentifiedImageError:
        if stored.startswith((b"II*\0", b"MM\0*")):
            raise UnreadableImage("a TIFF that is damaged, or has other bands than grey, RGB or CMYK") from None
        raise UnreadableImage("not an image" if stored else "an empty file") from None
    except Image.DecompressionBombError:
        raise UnreadableImage("it has too many pixels") from None
    except Exception as error:  # Decoders fail in many ways, and no single file may end a run.
        raise UnreadableImage(first_line(error)) from None


def open_image(stored: bytes) -> Image.Image:
    """Only the header is read."""
    is_jpeg = stored.startswith(b"\xff\xd8\xff")
    opened = _open_jpeg(stored) if is_jpeg else Image.open(io.BytesIO(stored))
    if opened.format == "EPS":  # Pillow would hand it to Ghostscript, which runs it.
        raise UnidentifiedImageError
    if opened.width * opened.height > MAX_PIXELS_BY_FORMAT.get(str(opened.format), MAX_PIXELS):
        raise Image.DecompressionBombError
    if max(opened.size) > MAX_ASPECT * min(opened.size):
        raise ValueError(f"one side is over {MAX_ASPECT} times the other")
    return opened


def _open_jpeg(stored: bytes) -> Image.Image:
    """Pillow's limit on pixels, which is one for the whole process, is lifted while it reads the header."""
    with _PILLOWS_LIMIT:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return JpegImageFile(io.BytesIO(stored))
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def looks_like_image(file: Path | io.BytesIO) -> bool:
    """For a file whose name does not tell."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file) as opened:
            return opened.format in (*FORMATS, "MPO")
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def is_blank(image: Image.Image) -> bool:
    return image.getcolors(1) is not None
