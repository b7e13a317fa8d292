"""Where DSSG's teacher gets its [K, d] class anchors."""

from fractions import Fraction
from math import ceil

import torch
from torch import Tensor, nn

from sffda.models import SffdaForImageClassification


class LiveAnchors(nn.Module):
    """The class prompts, encoded at every step and with gradient (Eq. 3)."""

    def __init__(self, model: SffdaForImageClassification) -> None:
        super().__init__()
        self.prompts = model.text.stem(model.tokenize_prompts())

    def before_step(self, model: SffdaForImageClassification, step: int, steps_per_epoch: int) -> None:
        pass

    def forward(self, model: SffdaForImageClassification) -> Tensor:
        return model.pool_prompts(model.encode_texts(self.prompts))


class CalibratedAnchors(LiveAnchors):
    """Prototype anchor calibration: the prompts are encoded once in `interval` epochs, without gradient (Eq. 12)."""

    def __init__(self, model: SffdaForImageClassification, interval: float) -> None:
        super().__init__(model)
        self.interval = Fraction(str(interval))  # In floats, 3 × 0.2 is more than 0.6.

    @torch.no_grad()
    def before_step(self, model: SffdaForImageClassification, step: int, steps_per_epoch: int) -> None:
        period = self.interval * steps_per_epoch
        if ceil((step + 1) / period) > ceil(step / period):
            model.prototypes.copy_(super().forward(model))

    def forward(self, model: SffdaForImageClassification) -> Tensor:
        return model.prototypes
