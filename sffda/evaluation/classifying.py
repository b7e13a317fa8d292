"""What each head of a model says about the images of a target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import SystemRandom
from typing import Self

from sffda.classifiers import Classifier
from sffda.data.target import Target
from sffda.evaluation.predictions import Predictions, predict_heads
from sffda.features.cache import FeatureCache
from sffda.features.extraction import Extraction, extract_parts, require_readable, with_captions
from sffda.hardware import Hardware, short_of_memory

IMAGES_BETWEEN_TRIMS = 100
PART_IMAGES = 8192  # that each process classifies at a time,
PART_LOGITS = 2**22  # unless they would have more logits than this


@dataclass(frozen=True)
class Classified:
    """Each head's predictions for some `rows` of a target, why each unreadable file was skipped, and the blank ones.

    Attributes:
        keys: The hashes of those rows' content.
    """

    rows: list[int]
    keys: list[str]
    heads: dict[str, Predictions]
    skipped: dict[str, str]
    blank: list[str]

    @classmethod
    def of(cls, extraction: Extraction, heads: dict[str, Predictions]) -> Self:
        return cls(extraction.rows, extraction.keys, heads, extraction.skipped, extraction.blank)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        rows = [row for part in parts for row in part.rows]
        keys = [key for part in parts for key in part.keys]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        answered = [part for part in parts if part.rows]
        names = dict.fromkeys(name for part in answered for name in part.heads)
        # The image-only head stands in for one that a part lacks: the student without captions, or the solver.
        columns = {name: [part.heads.get(name) or part.heads["image-only"] for part in answered] for name in names}
        heads = {name: Predictions.merge(column, order) for name, column in columns.items()}
        skipped = {name: reason for part in parts for name, reason in part.skipped.items()}
        blank = [name for part in parts for name in part.blank]
        return cls(sorted(rows), [keys[place] for place in order], heads, skipped, blank)

    def before(self, end: int) -> Self:
        """Only the rows before `end`."""
        kept = [place for place, row in enumerate(self.rows) if row < end]
        heads = {name: Predictions.merge([head], kept) for name, head in self.heads.items()}
        return replace(self, rows=self.rows[: len(kept)], keys=self.keys[: len(kept)], heads=heads)

    @property
    def final(self) -> Predictions:
        """The predictions of the head that knows the most."""
        return list(self.heads.values())[-1]

    def answers(self, class_names: Sequence[str]) -> dict[int, str]:
        return {row: class_names[label] for row, label in zip(self.rows, self.final.labels.tolist(), strict=True)}


def classify_all(model: Classifier, target: Target, hardware: Hardware) -> Classified:
    return Classified.merge(list(classify_in_parts(model, target, hardware)))


def classify_in_parts(model: Classifier, target: Target, hardware: Hardware) -> Iterator[Classified]:
    """In order. Nothing of a part is kept once the next one is asked for."""
    model = model.eval().on_device(hardware)
    readable: list[int] = []
    skipped: dict[str, str] = {}
    with short_of_memory("Lower --precision, or choose another --device."):
        for extraction in extract_in_parts(model, target, range(len(target))):
            readable = readable or extraction.rows
            skipped = skipped or extraction.skipped
            yield classify(model, target, extraction)
    require_readable(readable, skipped)


def extract_in_parts(model: Classifier, target: Target, rows: Sequence[int]) -> Iterator[Extraction]:
    """For a model that is on its device. The cache is held to its limit on the way."""
    for extraction in extract_parts(model, target, rows, min(PART_IMAGES, PART_LOGITS // len(model.class_names))):
        yield extraction
        # Trimming lists the whole cache, which a call on a few images should seldom wait for.
        if SystemRandom().random() < len(extraction.rows) / IMAGES_BETWEEN_TRIMS:
            FeatureCache().trim()


def classify(model: Classifier, target: Target, extraction: Extraction) -> Classified:
    captions = [target.captions[row] for row in extraction.rows] if model.reads_captions else []
    return Classified.of(extraction, predict_heads(model, with_captions(extraction.features, model, captions)))
