"""Learning from a few labels: a Gaussian process whose prior mean is the label-free answer.

The labels decide how far that answer is trusted, and their residuals spread to similar images and through their
clusters, so that one label can rename a cluster. M is the number of distinct images, L of labels and K of classes.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.solvers.calibration import CalibrationConfig, estimate_accuracy
from sffda.solvers.graph_mixture import SolverConfig, structure, structure_support
from sffda.solvers.neighbours import group_means
from sffda.solvers.problem import UNLABELLED, Solution

ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class FewLabelsConfig:
    """The constants of `learn` and `choose_images`.

    Attributes:
        smoothing_steps: Steps of diffusion over the graph, each of which keeps half of an image's own embedding.
        bandwidth: Of the kernel's RBF term, in units of cosine.
        linear_weight: Of its linear term.
        cluster_weight: Of its term for being in the same label-free cluster.
        noise: The variance of a label.
        trust_prior: The precision of the prior that the label-free answer is fully right.
        suspect_margin: A label is suspect if the others prefer another class by this much.
        suspect_noise: The further variance of such a label.
        posterior_weight: Turns the posterior mean into logits.
        rounds: Of the mean-field iteration that follows.
        temperature: Undoes its counting the same evidence several times.
        max_labels: The process is fitted to at most so many. The rest still hold their images in the iteration.
        min_uncertainty: What an image counts for, in the choice, when its class is certain.
        pool_size: The choice is among at most so many images, drawn by their uncertainty.
    """

    smoothing_steps: int = 2
    bandwidth: float = 0.5
    linear_weight: float = 0.3
    cluster_weight: float = 0.5
    noise: float = 0.1
    trust_prior: float = 2.0
    suspect_margin: float = 0.6
    suspect_noise: float = 1.0
    posterior_weight: float = 10.0
    rounds: int = 3
    temperature: float = 3.0
    max_labels: int = 2048
    min_uncertainty: float = 0.03
    pool_size: int = 2048


DEFAULTS = FewLabelsConfig()


class Kernel:
    """The prior covariance between the distinct images of a label-free solution."""

    def __init__(self, solution: Solution, config: FewLabelsConfig) -> None:
        self.config = config
        own = points = F.normalize(solution.embedding.points, dim=1)
        for _ in range(config.smoothing_steps):
            points = (own + solution.graph.propagate(points)) / 2
        self.points = F.normalize(points, dim=1)
        self.probs = group_means(solution.probs, solution.embedding.groups)
        self.clusters = F.normalize(self.probs, dim=1)

    def __call__(self, rows: Tensor, columns: Tensor) -> Tensor:
        cosines = self.points[rows] @ self.points[columns].T
        shared = self.clusters[rows] @ self.clusters[columns].T
        rbf = ((cosines - 1) / self.config.bandwidth).exp()
        return rbf + self.config.linear_weight * cosines + self.config.cluster_weight * shared


@torch.no_grad()
def learn(label_free: Solution, labels: Tensor, config: FewLabelsConfig = DEFAULTS) -> Solution:
    """The solution that takes the [N] `labels` as given. A label of K adds a class, for the images of none."""
    rows = (labels != UNLABELLED).nonzero().flatten()
    if not len(rows):
        return label_free
    groups = label_free.embedding.groups
    classes = max(label_free.probs.shape[1], int(labels.max()) + 1)
    given = F.one_hot(labels[rows], classes).float()
    points, places = groups[rows].unique(return_inverse=True)
    targets = group_means(given, places)
    fitted = at_most(config.max_labels, len(points)).to(points.device)

    mean, left_out = _posterior(Kernel(label_free, config), points[fitted], targets[fitted], config)
    logits = unary = config.posterior_weight * mean
    support = structure_support(len(unary), classes, SolverConfig())
    for _ in range(config.rounds):
        probs = logits.softmax(dim=1).index_put((points,), targets)
        logits = unary + support * structure(label_free.embedding, label_free.graph, probs, SolverConfig())
    probs = (logits / config.temperature).softmax(dim=1).index_put((points,), targets)
    probs = probs[groups].index_put((rows,), given)

    votes = targets.index_put((fitted,), left_out)[places]
    suspects = rows[_margins(votes, given) > config.suspect_margin]
    cross_validated = dict(zip(rows.tolist(), votes.argmax(dim=1).tolist(), strict=True))
    estimate = estimate_accuracy(probs.amax(dim=1), len(mean), CalibrationConfig())
    return replace(
        label_free,
        probs=probs,
        estimated_accuracy=estimate,
        cross_validated=cross_validated,
        suspects=suspects.tolist(),
    )


def at_most(limit: int, count: int) -> Tensor:
    """A seeded sample of the positions up to `count`."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:limit].sort().values


def _posterior(kernel: Kernel, points: Tensor, targets: Tensor, config: FewLabelsConfig) -> tuple[Tensor, Tensor]:
    """The [M, K] posterior mean, and for each of the L labelled `points` the mean that it has without its label."""
    classes = targets.shape[1]
    prior = F.pad(kernel.probs, (0, classes - kernel.probs.shape[1])) - 1 / classes
    has_label = targets.any(dim=0)
    targets = targets - 1 / classes
    covariance = kernel(points, points) + config.noise * torch.eye(len(points), device=points.device)
    precision = torch.linalg.inv(covariance)
    # The weight of the prior mean, by generalised least squares.
    weighted = precision @ prior[points]
    agreement = (weighted * targets).sum() + config.trust_prior
    trust = (agreement / ((weighted * prior[points]).sum() + config.trust_prior)).clamp(0, 1)
    trust = torch.where(has_label, trust, 1)  # The text is all that speaks for a class without a label.
    residuals = targets - trust * prior[points]
    left_out = targets - precision @ residuals / precision.diagonal()[:, None]

    is_suspect = _margins(left_out, targets + 1 / classes) > config.suspect_margin
    weights = torch.linalg.solve(covariance + torch.diag(config.suspect_noise * is_suspect), residuals)
    everything = torch.arange(len(prior), device=points.device)
    correction = torch.cat([kernel(rows, points) @ weights for rows in everything.split(ROWS_AT_ONCE)])
    return trust * prior + correction, left_out


def _margins(votes: Tensor, given: Tensor) -> Tensor:
    """How far each row's favourite class leads the one that is `given`."""
    return votes.amax(dim=1) - (votes * given).sum(dim=1)
