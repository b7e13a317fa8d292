"""Labelled images as features, and seeded subsets of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from sffda.features.table import Features
from sffda.solvers.problem import Problem

WHOLE = "whole sets"
LONG_TAIL = "long tails"
PARTIAL = "two fifths of the classes"
SMALL = "200 images"
KINDS = (WHOLE, LONG_TAIL, PARTIAL, SMALL)
ONE_CLASS = "one class"
TINY = "20 images"
LARGE_CHANGE = 5  # points of accuracy


@dataclass(frozen=True, eq=False)
class Trial:
    """A set, or a subset of the given `kind`, with all of the set's class names.

    Attributes:
        weight: The [K, d] zero-shot classifier, at the backbone's logit scale.
        truth: The [N] true classes. They choose subsets and score, and never enter `problem`.
    """

    domain: str
    kind: str
    features: Features
    weight: Tensor
    truth: Tensor
    backbone: str = ""

    @property
    def zero_shot(self) -> Tensor:
        return self.features.images @ self.weight.T

    @property
    def problem(self) -> Problem:
        return Problem(self.features, self.zero_shot)

    def select(self, rows: Tensor) -> Self:
        return replace(self, features=self.features.select(rows.tolist()), truth=self.truth[rows])

    def accuracy(self, labels: Tensor) -> float:
        return percent(labels == self.truth)

    def gain(self, labels: Tensor) -> float:
        """In points over zero-shot."""
        return self.accuracy(labels) - self.accuracy(self.zero_shot.argmax(dim=1))


def percent(flags: Tensor) -> float:
    return 100 * int(flags.sum()) / len(flags)


def generator_for(trial: Trial, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(1000 * seed + len(trial.truth))


def with_subsets(sets: Sequence[Trial], seeds: Sequence[int]) -> list[Trial]:
    return [*sets, *(subset(whole, kind, seed) for whole in sets for kind in KINDS[1:] for seed in seeds)]


def subset(whole: Trial, kind: str, seed: int) -> Trial:
    choose_rows = {
        LONG_TAIL: _long_tail,
        PARTIAL: _some_classes,
        SMALL: partial(_sample, count=200),
        ONE_CLASS: _one_class,
        TINY: partial(_sample, count=20),
    }[kind]
    rows = choose_rows(whole.truth, generator_for(whole, seed))
    return replace(whole.select(rows.sort().values), kind=kind)


def halves(whole: Trial, seeds: Sequence[int]) -> Iterator[tuple[Trial, Trial]]:
    """A half to adapt on and the unseen half, both ways round for each seed."""
    for seed in seeds:
        order = torch.randperm(len(whole.truth), generator=generator_for(whole, seed))
        first, second = (whole.select(rows) for rows in order.chunk(2))
        yield first, second
        yield second, first


def _long_tail(truth: Tensor, generator: torch.Generator) -> Tensor:
    """The share of a class that is kept falls tenfold, from the first of a random order to the last."""
    classes = torch.randperm(int(truth.max()) + 1, generator=generator)
    kept = []
    for rank, label in enumerate(classes):
        rows = (truth == label).nonzero().flatten()
        count = max(1, round(len(rows) * 10 ** (-rank / (len(classes) - 1))))
        kept.append(rows[torch.randperm(len(rows), generator=generator)[:count]])
    return torch.cat(kept)


def _some_classes(truth: Tensor, generator: torch.Generator) -> Tensor:
    classes = torch.randperm(int(truth.max()) + 1, generator=generator)
    return torch.isin(truth, classes[: max(2, round(0.4 * len(classes)))]).nonzero().flatten()


def _one_class(truth: Tensor, generator: torch.Generator) -> Tensor:
    return (truth == truth[_sample(truth, generator, 1)]).nonzero().flatten()


def _sample(truth: Tensor, generator: torch.Generator, count: int) -> Tensor:
    return torch.randperm(len(truth), generator=generator)[:count]
