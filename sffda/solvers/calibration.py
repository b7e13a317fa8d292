"""Probabilities that can be thresholded, and the accuracy that they imply. No label is needed.

The solver's own margins say whether an image belongs to its cluster, but not whether the cluster has the right name.
So the chance that an answer is right is a logistic function of six signals, of which four are about the teacher.
"""

from dataclasses import dataclass
from math import hypot, sqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.losses import effective_classes
from sffda.solvers.graph_mixture import (
    SolverConfig,
    class_means,
    disagreement,
    standardize,
    structure_support,
    z_scores,
)
from sffda.solvers.neighbours import KnnGraph, group_means


@dataclass(frozen=True)
class CalibrationConfig:
    """The constants of the calibration. `weights` and `bias` are a logistic regression on labelled sets and subsets.

    Attributes:
        weights: The weight of each of the `confidence_signals`.
        bias: The log-odds when all signals are 0.
        range_half_width: Half the range of a large set's estimate p at p = 0.5. It shrinks with p (1 - p).
        range_standard_errors: How many binomial standard errors widen that range.
        max_margin: Margins beyond this many nats are no further evidence.
        snr_limits: The range of signal-to-noise ratios that the weights hold for.
        newton_iterations: Steps of the search for each image's temperature.
    """

    weights: tuple[float, ...] = (0.195, 1.729, 1.198, 1.549, 2.597, -1.64)
    bias: float = -4.4
    range_half_width: float = 0.23
    range_standard_errors: float = 1.5
    max_margin: float = 20.0
    snr_limits: tuple[float, float] = (0.5, 6.0)
    newton_iterations: int = 12


@dataclass(frozen=True)
class AccuracyEstimate:
    """An accuracy and its range, in percent."""

    value: float
    low: float
    high: float


def confidence_signals(logits: Tensor, zero_shot: Tensor, graph: KnnGraph, config: CalibrationConfig) -> Tensor:
    """For the solver's [N, K] logits, [N, 6] signs that its answers are right.

    They are the answer's log-odds; the mean probability that zero-shot gives it over the images of its class;
    zero-shot's mean top probability; the log of the set's `naming_snr`, as far as the set is large enough to tell; how
    often zero-shot gives neighbours different labels, which is noise that the solver removes; and the log of how much
    larger than usual the answer's class is, since a large one has often swallowed another.
    """
    num_images, num_classes = logits.shape
    top, labels = logits.max(dim=1, keepdim=True)
    margin = (top[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(dim=1)).clamp(max=config.max_margin)
    probs = zero_shot.softmax(dim=1)
    classes = labels[:, 0].unique(return_inverse=True)[1]
    of_class = group_means(probs.gather(1, labels), classes)[classes]
    snr = naming_snr(labels[:, 0], zero_shot).clamp(*config.snr_limits).log()
    snr *= structure_support(num_images, num_classes, SolverConfig())
    of_set = margin.new_tensor([probs.amax(dim=1).mean(), snr, disagreement(graph, zero_shot.argmax(dim=1))])
    shares = labels[:, 0].bincount() / num_images
    excess = (shares * effective_classes(shares)).clamp(min=1).log()[labels]
    return torch.cat([margin[:, None], of_class, of_set.expand(num_images, 3), excess], dim=1)


def naming_snr(labels: Tensor, zero_shot: Tensor) -> Tensor:
    """How far a class's images raise its own logit, over how far they move those of the other classes."""
    teacher = standardize(zero_shot)
    num_classes = teacher.shape[1]
    members = F.one_hot(labels, num_classes).to(teacher.dtype)
    class_prior = members.mean(dim=0)
    means = class_means(z_scores(teacher), members)
    signal = class_prior @ means.diagonal()
    noise = class_prior @ (means.square().sum(dim=1) - means.diagonal().square()) / (num_classes - 1)
    return signal / noise.clamp(min=1e-6).sqrt()


def calibrate(logits: Tensor, signals: Tensor, config: CalibrationConfig) -> Tensor:
    """[N, K] probabilities in the order of `logits`, each row at the temperature that gives its top the right odds."""
    target = signals @ signals.new_tensor(config.weights) + config.bias
    top, labels = logits.max(dim=1, keepdim=True)
    gaps = logits - top
    # The top's log-odds are concave in the inverse temperature, so Newton's method from below cannot overshoot.
    lowest = 0.002
    inverse = torch.full_like(top, lowest)
    for _ in range(config.newton_iterations):
        others = (inverse * gaps).scatter(1, labels, -torch.inf)
        slope = -(others.softmax(dim=1) * gaps).sum(dim=1)
        step = (target + others.logsumexp(dim=1)) / slope.clamp(min=1e-6)
        inverse = (inverse + step[:, None]).clamp(lowest, 1.0)
    return (inverse * gaps).softmax(dim=1)


def estimate_accuracy(scores: Tensor, distinct_images: int, config: CalibrationConfig) -> AccuracyEstimate:
    """The mean of the [N] calibrated top probabilities, with a range.

    A cluster with the wrong name is wrong as a whole, so most of the range does not shrink as the set grows.
    """
    value = min(max(float(scores.mean()), 0.01), 0.99)
    variance = value * (1 - value)
    sampling = config.range_standard_errors * sqrt(variance / distinct_images)
    half_width = hypot(4 * config.range_half_width * variance, sampling)
    return AccuracyEstimate(100 * value, 100 * max(value - half_width, 0.0), 100 * min(value + half_width, 1.0))
