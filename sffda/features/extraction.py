"""The features of a target set, whole or part by part."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import datasets
import torch
from torch import Tensor

from sffda import distributed
from sffda.classifiers import Classifier, SffdaForImageClassification
from sffda.data.target import Target, read_column
from sffda.encoders.base import Encoder
from sffda.errors import UserError, examples
from sffda.features.encoding import Embedder
from sffda.features.streams import Embedded, ImageStream, TextStream, embed_images
from sffda.features.table import Features

log = logging.getLogger(__name__)

ROUNDING_ERROR = 0.042  # a generous distance between a bf16 embedding and its fp32 twin; 0.012 is usual


@dataclass(frozen=True)
class Extraction:
    """The `features` of those `rows` of a target that can be read, why each other was skipped, and the blank ones.

    Attributes:
        keys: The hashes of those rows' content.
    """

    rows: list[int]
    keys: list[str]
    features: Features
    skipped: dict[str, str]
    blank: list[str]


def image_stream(encoder: Encoder, dataset: datasets.Dataset) -> ImageStream:
    return ImageStream(encoder, dataset)


def extract(model: Classifier, target: Target, rows: Sequence[int], second: Encoder | None = None) -> Extraction:
    """`second` gives one more view, for the solver."""
    (whole,) = extract_parts(model, target, rows, second=second)
    return whole


def extract_parts(
    model: Classifier, target: Target, rows: Sequence[int], part_size: int | None = None, second: Encoder | None = None
) -> Iterator[Extraction]:
    """The `rows` in order, in parts of which each process embeds up to `part_size`."""
    encoders = model.image_encoders | ({"second": second} if second else {})
    has_one_head = isinstance(model, SffdaForImageClassification) and len(model.image_encoders) == 1
    borderline = BorderlineImages(model, target.dataset) if has_one_head else None
    for embedded in embed_images(list(map(Embedder, encoders.values())), target.dataset, rows, part_size):
        views = dict(zip(encoders, embedded.views, strict=True))
        if borderline:
            views["backbone"] = borderline.recompute_in_fp32(embedded.rows, views["backbone"])
        extraction = _readable(embedded, views, target.file_names)
        for name, reason in extraction.skipped.items() if extraction.rows or len(embedded.rows) < len(rows) else ():
            log.warning("Skipped %r: %s.", name, reason)
        if blank := extraction.blank:
            log.warning("%d images are blank, all of one colour: %s.", len(blank), examples(blank, 10))
        yield extraction


def require_readable(rows: Sequence[int], skipped: Mapping[str, str]) -> None:
    if not rows:
        name, reason = next(iter(skipped.items()))
        raise UserError(f"None of the images can be read ({name!r}: {reason}). Check the files.")


def embed_readable(model: Classifier, dataset: datasets.Dataset) -> Features:
    """For images that are known to be readable."""
    encoders = model.image_encoders
    (whole,) = embed_images(list(map(Embedder, encoders.values())), dataset, range(len(dataset)))
    return Features(read_column(dataset, "file_name"), dict(zip(encoders, whole.views, strict=True)))


def with_captions(features: Features, model: Any, captions: Sequence[str | None]) -> Features:
    """With the embeddings of those of the images' captions that exist."""
    present = {row: caption for row, caption in enumerate(captions) if caption}
    embeddings = TextStream(model.text, list(present.values())).embeddings() if present else None
    return replace(features, captions=embeddings, captioned=list(present))


class BorderlineImages:
    """Those of a dataset's images that 16 bits leave too near a border between two of a model's classes."""

    def __init__(self, model: Any, dataset: datasets.Dataset) -> None:
        self.model = model
        self.dataset = dataset

    @cached_property
    def exact(self) -> Embedder:
        return Embedder(self.model.vision.configured(dtype=torch.float32, split=None))

    @torch.no_grad()
    def recompute_in_fp32(self, rows: list[int], embeddings: Tensor) -> Tensor:
        """The embeddings of these rows, with those of the borderline ones computed again."""
        if self.model.vision.dtype == torch.float32:
            return embeddings
        head = self.model.image_head
        logits, classes = head(embeddings.to(self.model.device)).topk(2)
        normals = (head.weight[classes[:, 0]] - head.weight[classes[:, 1]]) / head.temperature
        reach = ROUNDING_ERROR * normals.square().mean(dim=1).sqrt()  # The error is spread over all directions.
        close = distributed.run_on_main_process((logits[:, 0] - logits[:, 1] < reach).nonzero().flatten().tolist)
        if not close:
            return embeddings
        wanted = [rows[at] for at in close]
        ours = set(distributed.share(rows))  # Any other image may lie in another process's shard.
        share = [row for row in wanted if row in ours]
        (again,) = embed_images([self.exact], self.dataset, wanted, title="Checking close calls", share=lambda _: share)
        return embeddings.index_put((torch.tensor(close),), again.views[0])


def _readable(embedded: Embedded, views: dict[str, Tensor], file_names: Sequence[str]) -> Extraction:
    features = Features([file_names[row] for row in embedded.rows], views)
    skipped = {file_names[row]: reason for row, reason in embedded.unreadable.items()}
    blank = [file_names[row] for row in embedded.blank]
    if not skipped:
        return Extraction(embedded.rows, embedded.keys, features, skipped, blank)
    places = [place for place, row in enumerate(embedded.rows) if row not in embedded.unreadable]
    rows = [embedded.rows[place] for place in places]
    return Extraction(rows, [embedded.keys[place] for place in places], features.select(places), skipped, blank)
