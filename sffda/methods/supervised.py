"""Training on the labels of a source domain. No adaptation uses it."""

import torch.nn.functional as F
from torch import Tensor, nn

from sffda.methods.base import Batch, Method

SMOOTHING = 0.1  # as in SHOT. A source model that is too sure of itself outvotes the other branch on the target.


class Supervised(Method):
    """Cross-entropy against the [N] `labels` of the training set's rows, smoothed."""

    needs_captions = False

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.labels = nn.Buffer(labels)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = batch.gather(self.model.vision.encode(batch.images))
        return {"cross_entropy": F.cross_entropy(logits, self.labels[batch.rows], label_smoothing=SMOOTHING)}

    def finalize(self) -> None:
        pass
