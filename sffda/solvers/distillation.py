"""Linear maps in closed form, with which an export learns what its model knows. docs/export.md measures them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.solvers.linear_head import scale_for

FOLDS = 10
TEMPERATURE = 2.0  # Softer answers let a class with few images borrow from those that resemble it.
LABEL_SHARE = 0.3  # of an image's target, for a label of score 1 that the user did not give
SHRINKAGE = 0.3  # images of spherical noise that are added to the covariance, for each dimension
EQUALIZING = 0.75  # 0 keeps each class mean's distance from the others, and 1 makes those distances equal.
NEVER = -1e4  # the bias of a class without images. It is finite in fp16 too.
RIDGES = [10 ** (power / 2) for power in range(6, -7, -1)]  # in mean squared lengths of a feature, strongest first


@dataclass(frozen=True)
class Teacher:
    """A model's [N, K] `logits`, its run's [N] `labels` with their `scores`, and which ones the user has `given`."""

    logits: Tensor
    labels: Tensor
    scores: Tensor
    given: Tensor

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.logits[rows], self.labels[rows], self.scores[rows], self.given[rows])

    @property
    def targets(self) -> Tensor:
        """How much each image counts for each class, as [N, K]. A class that is no image's label gets nothing."""
        hard = F.one_hot(self.labels, self.logits.shape[1]).float()
        soft = (self.logits / TEMPERATURE).softmax(dim=1) * hard.any(dim=0)
        shares = torch.where(self.given, 1.0, LABEL_SHARE * self.scores.clamp(1e-3, 1))
        return soft.lerp(hard, shares[:, None])


@dataclass(frozen=True)
class Distilled:
    """A [K, d] `weight` and a [K] `bias`, and for each image the answer of a head that was fitted without it."""

    weight: Tensor
    bias: Tensor
    cross_validated: Tensor


def distil(features: Tensor, teacher: Teacher) -> Distilled:
    """A head that gives [N, d] features the teacher's answers, and new images the teacher's mean score."""

    def held_out_logits(fitted: Tensor, held_out: Tensor) -> Tensor:
        return F.linear(features[held_out], *fit_discriminant(features[fitted], teacher.select(fitted).targets))

    logits = cross_validate(held_out_logits, len(features))
    scale = scale_for(logits, float(teacher.scores.mean()))
    weight, bias = fit_discriminant(features, teacher.targets)
    return Distilled(scale * weight, (scale * bias).clamp(min=NEVER), logits.argmax(dim=1))


def fit_discriminant(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Linear discriminant analysis of [N, d] features and soft [N, K] targets, with a shrunk covariance.

    The whitening is part of the [K, d] weight. The [K] bias is -inf for a class without images.
    """
    count, width = features.shape
    centre = features.mean(dim=0)
    spread = features.std(dim=0, correction=0)
    spread = spread.clamp(min=0.1 * float(spread.mean()) + 1e-12)  # A unit that is dead here may fire on new images.
    points = (features - centre) / spread
    targets = targets * count / targets.sum()
    sizes = targets.sum(dim=0)
    present = sizes > 0
    means = targets.T @ points / sizes.clamp(min=1e-9)[:, None]
    scatter = (targets.sum(dim=1) * points.T) @ points - (sizes * means.T) @ means
    covariance = (scatter + SHRINKAGE * width * torch.eye(width)) / count

    # In many dimensions, noise alone puts the mean of a few images far out, and its class is then seldom chosen.
    middle = means[present].mean(dim=0)
    directions = torch.linalg.solve(covariance, (means - middle).T).T
    squared_distances = (directions * (means - middle)).sum(dim=1).clamp(min=1e-9)
    gains = (squared_distances[present].mean() / squared_distances) ** (EQUALIZING / 2)
    weight = (present * gains)[:, None] * directions / spread
    bias = (sizes / count).log() - gains.square() * squared_distances / 2
    return weight, bias - weight @ (centre + middle * spread)


def fit_correction(rounded: Tensor, exact: Tensor) -> Tensor:
    """The [d, d] map that takes [N, d] `rounded` features nearest to the `exact` ones.

    It is a ridge regression that is held near the identity, as firmly as leaving out one image at a time advises.
    """
    inputs = rounded.double()
    errors = exact.double() - inputs
    gram = inputs @ inputs.T
    unit = gram.diagonal().mean() * torch.eye(len(gram))
    inverses = [torch.linalg.inv(gram + ridge * unit) for ridge in RIDGES]
    best = min(inverses, key=lambda inverse: float((inverse @ errors / inverse.diagonal()[:, None]).norm()))
    return torch.eye(rounded.shape[1]) + (inputs.T @ best @ errors).float()


def cross_validate(predict: Callable[[Tensor, Tensor], Tensor], count: int) -> Tensor:
    """For each of two or more rows, what `predict(fitted, held_out)` gives when the row is among those held out."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    parts = [predict(order[~torch.isin(order, fold)], fold) for fold in order.tensor_split(min(FOLDS, count))]
    return torch.cat(parts)[order.argsort()]
