"""From stored images to batches of bytes, in worker processes where that pays. Nothing here holds a model."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import datasets
import numpy as np
import torch
from PIL import Image

from sffda.data.augmentation import Stretch
from sffda.data.images import decode, is_blank
from sffda.data.preprocessing import Preprocessor, Sample
from sffda.data.storage import StoredImage, UnreadableImage, content, content_key, unreadable_key
from sffda.data.target import KEY, stored_images
from sffda.data.workers import fits_shared_memory, in_workers, worker_count

type Rows = Sequence[int]


@dataclass(frozen=True)
class ImageBatch:
    """Some rows of a dataset.

    Attributes:
        keys: A hash of each one's content.
        decoded: The places in the batch of those that were decoded.
        views: For each preprocessor, its stacked samples of those.
        unreadable: By place, why an image cannot be read. A black one stands in for it.
        blank: The places of the images of one colour.
    """

    rows: Rows
    keys: list[str]
    decoded: list[int]
    views: list[dict[str, Any]]
    unreadable: dict[int, str]
    blank: list[int]

    def converted(self, convert: Callable[[Any], Any]) -> Self:
        return replace(self, views=[{name: convert(values) for name, values in view.items()} for view in self.views])

    def pin_memory(self) -> Self:
        """The DataLoader calls this, in a thread of its own."""
        return self.converted(lambda values: torch.as_tensor(values).pin_memory())


class _Loaded(NamedTuple):
    key: str
    samples: list[Sample]
    fault: str = ""
    is_blank: bool = False


class ImageDataset:
    """A dataset's `image` column. Each image is read once, decoded once, and prepared for each of the `preprocessors`.

    Args:
        known: For each user of the images, the keys of those that it does not need. What none needs is not decoded.
    """

    def __init__(
        self,
        dataset: datasets.Dataset,
        preprocessors: Sequence[Preprocessor | Stretch],
        known: Sequence[Container[str]] = (),
    ) -> None:
        self.images = stored_images(dataset)
        self.preprocessors = list(dict.fromkeys(preprocessors))
        self.known = known

    def batches(self, plan: Iterable[Rows], count: int, size: int, device: torch.device) -> Iterator[ImageBatch]:
        """The `count` batches of the `plan`, which have up to `size` rows. A CPU needs its cores for the encoder."""
        workers = worker_count(count, needed=device.type != "cpu")
        value_bytes = sum(each.size**2 * (4 if each.is_plain else 12) for each in self.preprocessors)
        load = partial(self._for_transport, workers > 0 and fits_shared_memory(workers, size * value_bytes))
        for batch in in_workers(load, plan, workers, pin_memory=device.type == "cuda"):
            yield batch.converted(torch.as_tensor)

    def load(self, rows: Rows, everything: bool = False) -> ImageBatch:
        """One batch, in this process. It may be asked to decode `everything`, whatever is known."""
        return self._stacked(rows, everything).converted(torch.as_tensor)

    def _for_transport(self, shared_memory: bool, rows: Rows) -> ImageBatch:
        """Arrays leave a worker through a pipe, and tensors through shared memory."""
        return self.load(rows) if shared_memory else self._stacked(rows, everything=False)

    def _stacked(self, rows: Rows, everything: bool) -> ImageBatch:
        columns = self.images[rows if isinstance(rows, range) else list(rows)]
        arguments = partial(self._load, everything), rows, columns["image"], columns.get(KEY, [None] * len(rows))
        threads = min(torch.get_num_threads(), len(rows))
        with ThreadPoolExecutor(threads) as pool:
            loaded = list(pool.map(*arguments) if threads > 1 else map(*arguments, strict=True))
        decoded = [place for place, each in enumerate(loaded) if each.samples]
        views = zip(*(loaded[place].samples for place in decoded), strict=True)
        return ImageBatch(
            rows,
            [each.key for each in loaded],
            decoded,
            [{name: np.stack([sample[name] for sample in view]) for name in view[0]} for view in views],
            {place: each.fault for place, each in enumerate(loaded) if each.fault},
            [place for place, each in enumerate(loaded) if each.is_blank],
        )

    def _load(self, everything: bool, row: int, image: StoredImage, key: str | None) -> _Loaded:
        size = self.preprocessors[0].size
        if key and not (everything or self._is_needed(key)):
            return _Loaded(key, [])
        try:
            stored = content(image, key)
            key = key or content_key(stored)
            if not (everything or self._is_needed(key)):
                return _Loaded(key, [])
            decoded = decode(image | {"bytes": stored}, size)
        except UnreadableImage as error:
            return _Loaded(key or unreadable_key(row), self._prepare(Image.new("RGB", (size, size))), str(error))
        return _Loaded(key, self._prepare(decoded), is_blank=is_blank(decoded))

    def _is_needed(self, key: str) -> bool:
        return not (self.known and all(key in keys for keys in self.known))

    def _prepare(self, image: Image.Image) -> list[Sample]:
        return [preprocess(image) for preprocess in self.preprocessors]
