"""Embedding a whole target set."""

import logging
from collections.abc import Sequence

from torch import Tensor

from sffda.data.target import Target
from sffda.errors import UserError
from sffda.models import SffdaForImageClassification
from sffda.training.streams import ImageStream, TextStream

log = logging.getLogger(__name__)


def embed_images(images: ImageStream, target: Target) -> tuple[Target, Tensor, dict[str, str]]:
    """The readable part of the target, its embeddings, and why each other file was skipped."""
    embeddings = images.embeddings()
    named = zip(target.file_names, images.keys, strict=True)
    skipped = {name: images.unreadable[key] for name, key in named if key in images.unreadable}
    if not skipped:
        return target, embeddings, skipped
    rows = [row for row, key in enumerate(images.keys) if key not in images.unreadable]
    if not rows:
        name, reason = next(iter(skipped.items()))
        raise UserError(f"None of the images can be read ({name!r}: {reason}). Check the files.")
    for name, reason in skipped.items():
        log.warning("Skipped %r: %s.", name, reason)
    return target.select(rows), embeddings[rows], skipped


def embed_captions(
    model: SffdaForImageClassification, captions: Sequence[str | None]
) -> tuple[Tensor | None, list[int]]:
    """The embeddings of the captions that exist, and their rows."""
    present = {row: caption for row, caption in enumerate(captions) if caption}
    return TextStream(model, list(present.values())).embeddings() if present else None, list(present)
