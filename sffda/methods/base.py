"""What a Trainer asks of an objective."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from sffda.models import SffdaForImageClassification
from sffda.models.towers import Stem


@dataclass(frozen=True)
class Batch:
    """One step's inputs, for `encode_images` and `encode_texts`.

    Attributes:
        rows: The images' positions in the training set.
        progress: The share of training that is done, as a scalar.
    """

    images: Tensor | Stem
    captions: Tensor | Stem
    rows: Tensor
    progress: Tensor


class Method(nn.Module):
    """An objective. It holds the model and any state that only training needs."""

    model: SffdaForImageClassification
    citation: ClassVar[str] = ""

    def attach(self, model: SffdaForImageClassification) -> None:
        """Take the model, once its stems are frozen and before the first step."""
        self.model = model

    def head_parameters(self) -> list[nn.Parameter]:
        """The new weights, which learn faster than the pretrained ones."""
        return []

    def before_step(self, step: int, steps_per_epoch: int) -> None:
        """Update state that has no gradient."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Named, weighted losses. Their sum is minimised."""
        raise NotImplementedError

    def finalize(self) -> "Method | None":
        """Leave the model ready for use. A returned method goes on to train the heads, on final embeddings."""
        self.model.use_anchors()
        return None
