"""Images that are given as PIL objects."""

import io

from PIL import Image

from sffda.data.storage import StoredImage
from sffda.models.image_processing import as_viewed


def stored_image(image: Image.Image) -> StoredImage:
    """The pixels as they are now, since the caller may have changed them after opening the file."""
    image.load()  # or `as_viewed` would shrink the caller's own image
    lossless = io.BytesIO()
    as_viewed(image, max(image.size)).save(lossless, "PPM")
    return {"bytes": lossless.getvalue(), "path": None}
