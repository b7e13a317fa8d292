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
    """

    features: Features
    zero_shot: Tensor
    class_prior: Tensor | None = None
    labels: Tensor | None = None

    @property
    def views(self) -> list[Tensor]:
        """Those of the features that are embeddings."""
        return [view for name, view in self.features.views.items() if name in ("backbone", "second")]

    def select(self, rows: Sequence[int]) -> Self:
        labels = None if self.labels is None else self.labels[list(rows)]
        return type(self)(self.features.select(rows), self.zero_shot[list(rows)], self.class_prior, labels)

    def to(self, device: torch.device) -> Self:
        features = replace(self.features, views=self.features.views_on(device))
        class_prior, labels = (None if each is None else each.to(device) for each in (self.class_prior, self.labels))
        return type(self)(features, self.zero_shot.to(device), class_prior, labels)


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
    """

    probs: Tensor
    estimated_accuracy: AccuracyEstimate
    embedding: Embedding
    graph: KnnGraph
    cross_validated: dict[int, int] = field(default_factory=dict)
    suspects: list[int] = field(default_factory=list)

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
