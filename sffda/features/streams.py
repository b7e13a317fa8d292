"""An encoder with a numbered set of images or texts, and the one pass that embeds a set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

import datasets
import torch
import xxhash
from torch import Tensor

from sffda import distributed
from sffda.data.loader import ImageBatch, ImageDataset, Rows
from sffda.data.target import image_keys
from sffda.encoders.base import Encoder, Inputs
from sffda.features.encoding import Embedder, KeyedInputs, PrefixCache
from sffda.hardware import to_device
from sffda.progress import progress_bar


def slices[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def batch_size(encoder: Encoder, on_cpu: int = 32) -> int:
    return on_cpu if encoder.device.type == "cpu" else 4 * on_cpu


class TextStream:
    """Captions or class prompts, tokenised once."""

    def __init__(self, encoder: Encoder, texts: Sequence[str]) -> None:
        positions = {text: position for position, text in enumerate(dict.fromkeys(texts))}
        self.encoder = encoder
        self.prefixes = PrefixCache(encoder)
        self.tokens = encoder.preprocess(list(positions))[[positions[text] for text in texts]]
        self.keys = [xxhash.xxh3_128_hexdigest(ids.tobytes()) for ids in self.tokens.numpy()]

    def load(self, rows: Rows) -> Tensor:
        """The encoder's raw inputs."""
        return self.tokens[list(rows)]

    def batch(self, rows: Rows) -> Inputs:
        """The rows as the encoder's tail takes them."""
        if self.encoder.static_shapes:
            return self._on_device[to_device(torch.tensor(rows), self.encoder.device)]
        return self.prefixes.tail_inputs(self._keyed(rows), list(range(len(rows))))

    def embeddings(self) -> Tensor:
        """The [N, d] embeddings under the encoder's present weights, on the host. The processes share the work."""
        rows = {key: row for row, key in enumerate(self.keys)}
        ours = distributed.share(list(rows.values()))
        embedder = Embedder(self.encoder, self.prefixes)
        with progress_bar("Encoding texts", len(ours), "text") as bar:
            for some in slices(ours, batch_size(self.encoder, 64)):
                embedder.add(self._keyed(some))
                bar.update(len(some))
        places = {key: place for place, key in enumerate(rows)}
        return torch.cat(distributed.gathered(embedder.take()))[[places[key] for key in self.keys]]

    @cached_property
    def _on_device(self) -> Any:
        """All the tokens, as wide as the longest text needs."""
        return self.encoder.prefix(self.tokens)

    def _keyed(self, rows: Rows) -> KeyedInputs:
        def load(places: list[int]) -> Tensor:
            return self.load([rows[place] for place in places])

        return KeyedInputs([self.keys[row] for row in rows], load, self.tokens[list(rows)])


class ImageStream:
    """A dataset's images."""

    def __init__(self, encoder: Encoder, dataset: datasets.Dataset) -> None:
        self.encoder: Any = encoder
        self.dataset = dataset
        self.images = ImageDataset(dataset, [encoder.preprocess])

    @cached_property
    def keys(self) -> list[str]:
        return image_keys(self.dataset)

    def load(self, rows: Rows) -> Any:
        """The encoder's raw inputs."""
        return self.encoder.preprocess.finish(self.images.load(rows).views[0], self.encoder.device)

    def embeddings(self) -> Tensor:
        """The [N, d] embeddings under the encoder's present weights, on the host. The processes share the work."""
        (whole,) = embed_images([Embedder(self.encoder)], self.dataset, range(len(self.dataset)))
        return whole.views[0]


@dataclass(frozen=True)
class Embedded:
    """Some rows of a dataset, and each encoder's embeddings of them.

    Attributes:
        unreadable: By row, why an image cannot be read. A black one stood in for it.
        blank: The rows of the images of one colour.
    """

    rows: list[int]
    keys: list[str]
    views: list[Tensor]
    unreadable: dict[int, str]
    blank: list[int]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(
            [row for part in parts for row in part.rows],
            [key for part in parts for key in part.keys],
            list(map(torch.cat, zip(*(part.views for part in parts), strict=True))),
            {row: reason for part in parts for row, reason in part.unreadable.items()},
            [row for part in parts for row in part.blank],
        )


def embed_images(
    embedders: Sequence[Embedder],
    dataset: datasets.Dataset,
    rows: Rows,
    part_size: int | None = None,
    title: str = "Encoding images",
    share: Callable[[Rows], Rows] = distributed.share,
) -> Iterator[Embedded]:
    """The `rows` in order, in parts of which each process embeds up to `part_size`. By default there is one part.

    `share` gives this process's rows of a part.
    """
    first = embedders[0].encoder
    images = ImageDataset(dataset, [each.encoder.preprocess for each in embedders], [each.known for each in embedders])
    size = batch_size(first)
    parts = slices(rows, (part_size or len(rows)) * distributed.count())
    plans = [slices(share(part), size) for part in parts]
    batches = images.batches(chain.from_iterable(plans), sum(map(len, plans)), size, first.device)
    with progress_bar(title, sum(len(batch) for plan in plans for batch in plan), "image") as bar:
        for plan in plans:
            ours = Embedded([], [], [], {}, [])
            for batch in islice(batches, len(plan)):
                for embedder in embedders:
                    embedder.add(keyed_images(images, batch, embedder.encoder))
                ours.rows.extend(batch.rows)
                ours.keys.extend(batch.keys)
                ours.unreadable.update({batch.rows[place]: reason for place, reason in batch.unreadable.items()})
                ours.blank.extend(batch.rows[place] for place in batch.blank)
                bar.update(len(batch.rows))
            ours.views.extend(embedder.take() for embedder in embedders)
            yield Embedded.join(distributed.gathered(ours))


def keyed_images(images: ImageDataset, batch: ImageBatch, encoder: Encoder) -> KeyedInputs:
    """A batch for one of the encoders that `images` serves. Any that it needs after all are decoded here."""
    view = images.preprocessors.index(encoder.preprocess)
    faulty = {*batch.unreadable, *batch.blank}

    def load(places: list[int]) -> Inputs:
        decoded = {place: at for at, place in enumerate(batch.decoded)}
        if places == batch.decoded:
            samples = batch.views[view]
        elif decoded.keys() >= set(places):
            samples = {name: values[[decoded[place] for place in places]] for name, values in batch.views[view].items()}
        else:
            again = images.load([batch.rows[place] for place in places], everything=True)
            batch.unreadable.update({places[at]: reason for at, reason in again.unreadable.items()})
            faulty.update(batch.unreadable)
            samples = again.views[view]
        return encoder.preprocess.finish(samples, encoder.device)

    return KeyedInputs(batch.keys, load, uncached=faulty)
