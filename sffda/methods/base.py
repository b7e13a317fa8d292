"""What a Trainer asks of an objective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sffda import distributed
from sffda.config.options import Options
from sffda.encoders.base import Encoder, Inputs


@dataclass(frozen=True)
class Batch:
    """This process's share of a batch.

    Attributes:
        images: The input of `encode_images`.
        captions: The input of `encode_texts`, for a method that needs captions.
        rows: The positions in the training set of the whole batch, over all processes.
        pixels: The images' pixel values, for a method that needs them.
        tokens: With patch dropout, the [B, kept] positions of each image's tokens that `Method.encode_images` keeps.
    """

    images: Inputs
    captions: Inputs | None
    rows: Tensor
    pixels: Tensor | None = None
    tokens: Tensor | None = None

    def gather(self, values: Tensor) -> Tensor:
        """From a row for each image of the share to a row for each of `rows`, with gradient."""
        return distributed.gather(values, len(self.rows))


class Method(nn.Module):
    """An objective. It holds the model and any state that only training needs, all of it in `state_dict`.

    Attributes:
        Config: The class of its options, which are the constructor's keywords and become `config`.
        observed: What `forward` notes about a batch for later analysis, such as `pseudo_labels`.
        is_replayable: Whether `forward` and `objective` depend on tensors alone and read none, so that a CUDA graph can
            stand in for them. `progress` is then a tensor. A subclass must say so again.
    """

    Config: ClassVar[type[Options]] = Options
    needs_captions = True
    needs_pixels = False
    is_replayable = False
    model: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.is_replayable = vars(cls).get("is_replayable", False)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.config: Any = self.Config(**options)
        self.observed: dict[str, Tensor] = {}

    def attach(self, model: Any) -> None:
        """Take the model, as it computes in training, before the first step."""
        self.model = model

    def prepare(self, images: int) -> None:
        """Make room for any state that has a row for each training image. It follows `attach`."""

    def head_parameters(self) -> list[nn.Parameter]:
        """The new weights, which learn faster than the pretrained ones."""
        return []

    def before_epoch(self, epoch: int, embed: Callable[[Encoder], Tensor]) -> None:
        """Update state from the whole set. `embed` gives an image encoder's output for every image."""

    def before_step(self, step: int, steps_per_epoch: int) -> None:
        """Update state that has no gradient."""

    def encode_images(self, batch: Batch) -> Tensor:
        """The embeddings of this process's share, after any patch dropout."""
        images = batch.images if batch.tokens is None else self.model.vision.keep_tokens(batch.images, batch.tokens)
        return self.model.encode_images(images)

    def embed(self, batch: Batch) -> tuple[Tensor, Any]:
        """The [B, d] embeddings of the whole batch's images, and of their captions if there are any."""
        images = batch.gather(self.encode_images(batch))
        return images, None if batch.captions is None else batch.gather(self.model.encode_texts(batch.captions))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Named, weighted losses. They are recorded as they are, so that a curve shows learning and no schedule."""
        raise NotImplementedError

    def objective(self, terms: dict[str, Tensor], progress: float | Tensor) -> Tensor:
        """What is minimised, when the share `progress` of training is done."""
        return torch.stack(list(terms.values())).sum()

    def finalize(self) -> Method | None:
        """Leave the model ready for use. A returned method goes on to train the heads, on final embeddings."""
        self.model.use_anchors()
        return None

    @contextmanager
    def previewed(self) -> Iterator[None]:
        """The model as it would be if training ended now. Training then goes on undisturbed."""
        kept = [*self.buffers(), *(self.model.image_head.parameters() if hasattr(self.model, "image_head") else ())]
        before = [(tensor, tensor.detach().clone()) for tensor in kept]
        self.eval().finalize()
        yield
        for tensor, value in before:
            tensor.data.copy_(value)
