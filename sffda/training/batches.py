"""Each step's batches, on the device."""

from collections.abc import Iterator, Sequence
from itertools import chain

import datasets
import torch
from torch import Tensor

from sffda import distributed
from sffda.config.training import TrainingArguments
from sffda.data.augmentation import augment, before_augmentation, kept_patches, kept_tokens
from sffda.data.loader import ImageBatch, ImageDataset, Rows
from sffda.data.preprocessing import BYTES
from sffda.encoders.base import Encoder, Inputs
from sffda.errors import UserError, examples
from sffda.features.encoding import PrefixCache
from sffda.features.streams import TextStream, keyed_images, slices
from sffda.hardware import to_device
from sffda.methods.base import Batch
from sffda.progress import progress_bar
from sffda.training.schedule import Schedule

RESIDENT_BYTES = 1_000_000_000  # of decoded images, in the host's memory
RESIDENT_SHARE = 0.2  # and of a GPU's


class TrainingBatches:
    """The images of `dataset`, with their captions if they are needed.

    An image comes as the cached output of the frozen blocks if there are any and it is not augmented. Otherwise a small
    set is decoded once and stays on the device, and a large one is decoded again for each epoch.

    Args:
        numbers: The images' rows in the user's own dataset, for messages.
    """

    def __init__(
        self,
        encoder: Encoder,
        dataset: datasets.Dataset,
        captions: TextStream | None,
        args: TrainingArguments,
        needs_pixels: bool,
        numbers: Sequence[int],
    ) -> None:
        self.encoder = encoder
        self.captions = captions
        self.augmentation = args.augmentation or "none"
        self.kept_patches = kept_patches(len(encoder.patch_tokens), args.patch_dropout or 0)
        self.seed = args.seed
        self.needs_pixels = needs_pixels
        self.numbers = numbers
        self.prefixes = PrefixCache(encoder)
        self.uses_prefixes = self.augmentation == "none" and bool(encoder.prefix_size())
        self.prepare = before_augmentation(encoder.preprocess, self.augmentation)
        self.decodes = needs_pixels or not self.uses_prefixes
        self.images = ImageDataset(dataset, [self.prepare], [] if self.decodes else [self.prefixes.namespace])

    def __call__(self, schedule: Schedule, start: int) -> Iterator[Batch]:
        """Those of each step from `start` on."""
        count = (schedule.steps - start) * schedule.batches_per_step
        if not self.uses_prefixes and count * schedule.batch_size > schedule.images and self._fits():
            return self._from_device(schedule.batches(start))
        shares = (distributed.share(rows) for _, rows in schedule.batches(start))
        loaded = self.images.batches(shares, count, schedule.batch_size, self.encoder.device)
        return (
            self._from_loader(*planned, batch) for planned, batch in zip(schedule.batches(start), loaded, strict=True)
        )

    def _from_device(self, plan: Iterator[tuple[int, list[int]]]) -> Iterator[Batch]:
        resident = self._decode_all()
        for epoch, rows in plan:
            ours = distributed.share(rows)
            pixels = self._pixels({BYTES: resident[to_device(torch.tensor(ours), resident.device)]}, epoch, ours)
            yield self._batch(epoch, rows, pixels, pixels)

    def _from_loader(self, epoch: int, rows: Rows, loaded: ImageBatch) -> Batch:
        pixels = self._pixels(loaded.views[0], epoch, loaded.rows) if self.decodes else None
        images: Inputs | None = pixels
        if self.uses_prefixes:
            keyed = keyed_images(self.images, loaded, self.encoder)
            images = self.prefixes.tail_inputs(keyed, list(range(len(loaded.rows))))
        self._require_readable(loaded)
        assert images is not None
        return self._batch(epoch, rows, images, pixels)

    def _batch(self, epoch: int, rows: Rows, images: Inputs, pixels: Tensor | None) -> Batch:
        device = self.encoder.device
        ours = distributed.share(rows)
        captions = self.captions.batch(ours) if self.captions else None
        tokens = None
        if self.kept_patches < len(self.encoder.patch_tokens):
            tokens = kept_tokens(self.encoder.patch_tokens, self.kept_patches, self._seeds(epoch, ours))
            tokens = to_device(tokens, device)
        on_device = to_device(torch.tensor(rows), device)
        return Batch(images, captions, on_device, pixels if self.needs_pixels else None, tokens)

    def _seeds(self, epoch: int, rows: Rows) -> list[str]:
        """An image's draws do not depend on its batch or its process."""
        return [f"{self.seed} {epoch} {row}" for row in rows]

    def _pixels(self, samples: dict[str, Tensor], epoch: int, rows: Rows) -> Tensor:
        preprocess = self.encoder.preprocess
        if self.augmentation != "none":
            images = to_device(samples[BYTES], self.encoder.device)
            samples = {BYTES: augment(images, self.augmentation, preprocess.size, self._seeds(epoch, rows))}
        return preprocess.finish(samples, self.encoder.device)

    def _fits(self) -> bool:
        device = self.encoder.device
        on_gpu = device.type == "cuda"
        room = RESIDENT_SHARE * torch.cuda.get_device_properties(device).total_memory if on_gpu else RESIDENT_BYTES
        return self.prepare.is_plain and len(self.numbers) * 4 * self.prepare.size**2 <= room

    def _decode_all(self) -> Tensor:
        count = len(self.numbers)
        plan = slices(range(count), 32)
        batches = self.images.batches(plan, len(plan), 32, self.encoder.device)
        first = next(batches)
        resident = torch.empty(count, *first.views[0][BYTES].shape[1:], dtype=torch.uint8, device=self.encoder.device)
        with progress_bar("Decoding images", count, "image") as bar:
            for batch in chain([first], batches):
                self._require_readable(batch)
                resident[batch.rows[0] : batch.rows[-1] + 1] = batch.views[0][BYTES]
                bar.update(len(batch.rows))
        return resident

    def _require_readable(self, batch: ImageBatch) -> None:
        if batch.unreadable:
            rows = examples(self.numbers[batch.rows[place]] for place in batch.unreadable)
            reason = next(iter(batch.unreadable.values()))
            raise UserError(f"The images in rows {rows} of the dataset cannot be read: {reason}. Remove them.")


class EmbeddingBatches:
    """For heads that train alone: the embeddings of all images, and of their captions, on the device."""

    def __init__(self, images: Tensor, captions: Tensor | None, device: torch.device) -> None:
        self.images = images.to(device)
        self.captions = None if captions is None else captions.to(device)

    def __call__(self, schedule: Schedule, start: int) -> Iterator[Batch]:
        for _, each in schedule.batches(start):
            rows = to_device(torch.tensor(each), self.images.device)
            yield Batch(self.images[rows], None if self.captions is None else self.captions[rows], rows)
