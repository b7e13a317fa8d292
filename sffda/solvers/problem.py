"""What a solver is given, and what it returns. N is the number of images and K of classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from sffda.features.table import Features
from sffda.solvers.calibration import AccuracyEstimate
from sffda.solvers.embedding import Embedding
from sffda.solvers.neighbours import KnnGraph

UNLABELLED = -1
LEAST_PROBABILITY = 1e-9


@dataclass(frozen=True)
class Problem:
    """All that a fit may know. Labels that only score never enter it.

    Attributes:
        zero_shot: The backbone's [N, K] logits.
        class_prior: Each class's share of the images, if it is known.
        labels: The [N] classes to learn from: K for an image of no class, and `UNLABELLED` for most.
        captions: The [N, K] `caption_logits`, with NaN for an image that has no good caption.
    """

    features: Features
    zero_shot: Tensor
    class_prior: Tensor | None = None
    labels: Tensor | None = None
    captions: Tensor | None = None

    @property
    def views(self) -> list[Tensor]:
        """Those of the features that are embeddings."""
        return [view for name, view in self.features.views.items() if name in ("backbone", "second")]

    def select(self, rows: Sequence[int]) -> Self:
        labels, captions = (None if each is None else each[list(rows)] for each in (self.labels, self.captions))
        return type(self)(self.features.select(rows), self.zero_shot[list(rows)], self.class_prior, labels, captions)

    def to(self, device: torch.device) -> Self:
        tensors = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, features=replace(self.features, views=self.features.views_on(device)), **tensors)


@dataclass(frozen=True)
class Solution:
    """The answer for each image, and how it came about.

    Attributes:
        probs: [N, K] probabilities, with one more column if some label says "no class". A row's largest is calibrated.
        estimated_accuracy: That of `labels`.
        embedding: The distinct images, their neighbours and the groups of near-duplicates.
        graph: The weighted neighbours of the distinct images.
        cross_validated: By labelled row, the class that all the other labels give it.
        suspects: The labelled rows on which those others clearly disagree.
        used_captions: Whether captions were part of the teacher.
    """

    probs: Tensor
    estimated_accuracy: AccuracyEstimate
    embedding: Embedding
    graph: KnnGraph
    cross_validated: dict[int, int] = field(default_factory=dict)
    suspects: list[int] = field(default_factory=list)
    used_captions: bool = False

    @property
    def logits(self) -> Tensor:
        return self.probs.clamp(min=LEAST_PROBABILITY).log()

    @property
    def labels(self) -> Tensor:
        return self.probs.argmax(dim=1)

    def cpu(self) -> Self:
        embedding = Embedding(*(tensor.cpu() for tensor in vars(self.embedding).values()))
        graph = KnnGraph(self.graph.indices.cpu(), self.graph.weights.cpu())
        return replace(self, probs=self.probs.cpu(), embedding=embedding, graph=graph)


def label_tensor(labels: Mapping[int, int], count: int) -> Tensor:
    """For `count` images, from the classes of some rows."""
    tensor = torch.full((count,), UNLABELLED)
    tensor[list(labels)] = torch.tensor(list(labels.values()), dtype=torch.long)
    return tensor
