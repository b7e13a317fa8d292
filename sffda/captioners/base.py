"""Captioning a target, batch by batch. Each caption is cached, so none is made twice."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from sffda import distributed
from sffda.config.captioning import CaptionOptions
from sffda.data.images import decode
from sffda.data.storage import UnreadableImage
from sffda.data.target import Target, image_keys
from sffda.errors import UserError
from sffda.features.cache import FeatureCache, single_file_value
from sffda.features.shards import CacheNamespace
from sffda.files import SURROGATE
from sffda.hashing import fingerprint
from sffda.progress import progress_bar

log = logging.getLogger(__name__)

SIDE = 512  # A larger image costs many times more, and tells a one-sentence caption nothing new.


def caption_namespace(modules: list[nn.Module], *settings: object) -> CacheNamespace:
    """Where one captioner's captions are kept. They may have been paid for, so no release changes the key."""
    return FeatureCache().namespace("captions", fingerprint(modules, *settings, version="0.3.0"))


def without_thoughts(answer: str) -> str:
    """On one line, what a model says after its <think> block. Nothing is left of an answer that was cut inside it."""
    said = answer.rpartition("</think>")[2].partition("<think>")[0]
    return " ".join(SURROGATE.sub("", said).split())


class Captioner(ABC):
    cache: CacheNamespace
    batch_size: int

    def __init__(self, options: CaptionOptions) -> None:
        self.options = options

    @abstractmethod
    def describe(self, images: dict[str, Image.Image]) -> Iterator[dict[str, str]]:
        """The captions of the images, under the same keys, in groups as they are finished."""

    def caption(self, target: Target, rows: Sequence[int]) -> Iterator[dict[int, str]]:
        """The captions of those `rows` that have none and can be read, a batch from each process at a time.

        Batches are cut from all of `rows`. A continued run so has the same ones, which round alike.
        """
        size = self.batch_size * distributed.count()
        batches = [
            [row for row in rows[at : at + size] if not target.captions[row]] for at in range(0, len(rows), size)
        ]
        with progress_bar("Captioning", sum(map(len, batches)), "image") as bar:
            for batch in filter(None, batches):
                yield distributed.merged(self._batch(target, distributed.share(batch)))
                bar.update(len(batch))

    def out_of_tokens(self) -> UserError:
        return UserError(
            f"The captioner was still thinking when its {self.options.caption_tokens} tokens ran out. "
            "Raise --caption-tokens, or choose a model that answers at once."
        )

    def _batch(self, target: Target, rows: Sequence[int]) -> dict[int, str]:
        some = target.dataset.select(rows)
        keys = image_keys(some)
        found = {key: caption for key in keys if (caption := self._cached(key))}
        images = {}
        for row, key, stored in zip(rows, keys, some["image"], strict=True):
            try:
                if key not in found:
                    images[key] = decode(stored, SIDE // 3, key)
                    images[key].thumbnail((SIDE, SIDE), Image.Resampling.LANCZOS)
            except UnreadableImage as error:
                log.warning("Did not caption %r: %s.", target.file_names[row], error)
        for answers in self.describe(images) if images else ():
            texts = {key: text for key, answer in answers.items() if (text := without_thoughts(answer))}
            self._keep(texts)
            found |= texts
            if any("<think>" in answer for key, answer in answers.items() if key not in texts):
                raise self.out_of_tokens()
        return {row: found[key] for row, key in zip(rows, keys, strict=True) if key in found}

    def _keep(self, texts: dict[str, str]) -> None:
        if rows := [torch.tensor(list(text.encode()), dtype=torch.uint8) for text in texts.values()]:
            self.cache.put(list(texts), pad_sequence(rows, batch_first=True, padding_value=ord(" ")))

    def _cached(self, key: str) -> str:
        kept = self.cache.get([key]).get(key, single_file_value(self.cache, key))
        return "" if kept is None else without_thoughts(kept.numpy().tobytes().decode(errors="ignore"))
