"""What a Trainer asks of an objective."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sffda.models import SffdaForImageClassification
from sffda.models.towers import Stem


@dataclass(frozen=True)
class Batch:
    """One step's inputs, for `encode_images` and `encode_texts`.

    Attributes:
        rows: The images' positions in the training set.
    """

    images: Tensor | Stem
    captions: Tensor | Stem
    rows: Tensor


class Method(nn.Module):
    """An objective. It holds the model and any state that only training needs."""

    model: SffdaForImageClassification

    def attach(self, model: SffdaForImageClassification) -> None:
        """Take the model, once its stems are frozen and before the first step."""
        self.model = model

    def head_parameters(self) -> list[nn.Parameter]:
        """The new weights, which learn faster than the pretrained ones."""
        return []

    def before_step(self, step: int, steps_per_epoch: int) -> None:
        """Update state that has no gradient."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Named, weighted losses. They are recorded as they are, so that a curve shows learning and no schedule."""
        raise NotImplementedError

    def objective(self, terms: dict[str, Tensor], progress: float) -> Tensor:
        """What is minimised, when the share `progress` of training is done."""
        return torch.stack(list(terms.values())).sum()

    def finalize(self) -> "Method | None":
        """Leave the model ready for use. A returned method goes on to train the heads, on final embeddings."""
        self.model.use_anchors()
        return None
