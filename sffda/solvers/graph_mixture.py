"""Labels for a whole set at once, from its zero-shot logits and the shape of its embeddings.

Each round of a mean-field iteration gives image i the logits

    teacher_weight * teacher[i, k] + mixture_weight * cosine(i, class k) + graph_weight * neighbours' probs[i, k]

The first rounds assume that all classes are equally frequent, which gives a cluster to the classes that a biased
teacher ignores. The later rounds learn the class prior instead. A class that has found a real cluster keeps it, and
one that only cut a piece from another class tends to give it back. Nothing decides whether the set is complete.
Between the two, clusters may exchange their names, which no image can do alone.

The teacher is the zero-shot logits, standardised. At the end they are also added as they are, at the temperature
that the backbone learned: a prompt's bias cannot be estimated from a few images, and a steady teacher has little.

N is the number of distinct images and K of classes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from sffda.solvers.embedding import Embedding
from sffda.solvers.neighbours import KnnGraph, knn_graph


@dataclass(frozen=True)
class SolverConfig:
    """The constants of `mean_field`. Weights are in nats.

    Attributes:
        teacher_weight: The weight of the standardised zero-shot logits.
        mixture_weight: The weight of the cosine to each class's mean.
        graph_weight: The weight of the neighbours' probabilities.
        prior_weight: The weight of the learned log class prior. 1 is Bayes' rule; more empties small classes sooner.
        mismatch_weight: The penalty on a class for each unit by which the teacher prefers another for its images.
        zero_shot_weight: The weight of the backbone's own logits, if neighbours always agree and a class has one image.
        zero_shot_decay: The power of the mean class size by which that weight falls.
        max_class_size: Beyond this mean class size it falls no further.
        debias: The share of each prompt's estimated bias that is removed, per unit of `disagreement`. It stops at 1.
        pseudo_count: A class of this many images counts half in that estimate.
        covariance_shrinkage: The share of the identity that is added to the within-class covariance.
        component_shares: The mixture is averaged over these leading shares of the principal components.
        bandwidth: The rank at which a neighbour's weight has fallen to 1/e.
        bandwidth_per_class_size: Its limit, as a share of the mean class size.
        min_class_size: At this mean class size, all terms but the teacher's count half.
        start_weight: The weight of the zero-shot logits in the first, balanced assignment.
        known_prior_strength: How firmly Sinkhorn holds the class sizes to a given prior, from 0 to 1.
        balanced_rounds: Rounds that treat all classes as present.
        free_rounds: Rounds that learn the class prior.
        sinkhorn_iterations: Iterations of each call to `sinkhorn`.
    """

    teacher_weight: float = 1.6
    mixture_weight: float = 12.0
    graph_weight: float = 4.0
    prior_weight: float = 1.0
    mismatch_weight: float = 4.0
    zero_shot_weight: float = 30.0
    zero_shot_decay: float = 0.7
    max_class_size: float = 60.0
    debias: float = 2.0
    pseudo_count: float = 5.0
    covariance_shrinkage: float = 0.2
    component_shares: tuple[float, ...] = (0.25, 0.5, 1.0)
    bandwidth: float = 5.0
    bandwidth_per_class_size: float = 0.15
    min_class_size: float = 4.0
    start_weight: float = 3.0
    known_prior_strength: float = 0.85
    balanced_rounds: int = 12
    free_rounds: int = 8
    sinkhorn_iterations: int = 10


def build_graph(embedding: Embedding, num_classes: int, config: SolverConfig) -> KnnGraph:
    """Weigh the neighbours, over a range of ranks that a class of the mean size can fill."""
    class_size = len(embedding.points) / num_classes
    return knn_graph(embedding.neighbours, min(config.bandwidth, config.bandwidth_per_class_size * class_size))


def mean_field(
    embedding: Embedding,
    graph: KnnGraph,
    zero_shot: Tensor,
    class_prior: Tensor | None,
    config: SolverConfig,
    votes: Tensor | None = None,
) -> Tensor:
    """Refine the [N, K] `zero_shot` logits. The result is overconfident until it is calibrated.

    `votes` are the probabilities that settle a tie between two names, if not zero-shot's own.
    """
    teacher = standardize(zero_shot)
    num_images, num_classes = teacher.shape
    # A given prior counts images, copies included. Without one, a burst of copies is one piece of evidence.
    copies = embedding.groups.bincount().to(teacher.dtype)
    masses = torch.ones_like(copies) if class_prior is None else copies / copies.mean()
    sizes = num_images * (torch.full_like(teacher[0], 1 / num_classes) if class_prior is None else class_prior)
    support = structure_support(num_images, num_classes, config)

    def hold_to_prior(logits: Tensor) -> Tensor:
        if class_prior is None:
            return logits
        logits = logits + class_prior.log()
        return sinkhorn(logits, masses, sizes, config.known_prior_strength, config.sinkhorn_iterations)

    balanced = z_scores(teacher)
    logits = sinkhorn(config.start_weight * balanced, masses, sizes, 1.0, config.sinkhorn_iterations)
    for _ in range(config.balanced_rounds):
        logits = hold_to_prior(
            config.teacher_weight * balanced + support * structure(embedding, graph, logits.softmax(dim=1), config)
        )
    if class_prior is None:  # A given prior ties each name to a size.
        votes = zero_shot.softmax(dim=1) if votes is None else votes
        logits = logits[:, match_names(logits.softmax(dim=1), teacher, votes)]
    # A teacher that gives neighbours the same label is probably right about which classes are rare, too.
    unsteadiness = disagreement(graph, teacher.argmax(dim=1))
    share = min(config.debias * unsteadiness, 1.0)
    for _ in range(config.free_rounds):
        probs = logits.softmax(dim=1)
        debiased = teacher - share * prompt_bias(teacher, probs, config.pseudo_count)
        evidence = structure(embedding, graph, probs, config)
        if class_prior is None:
            evidence += config.prior_weight * (probs.sum(dim=0) - probs + 1).log()
            # Neighbours hold one another in a class that is a piece of another, so the piece is judged as a whole.
            means = class_means(debiased, probs)
            evidence -= config.mismatch_weight * (means.amax(dim=1) - means.diagonal())
        logits = hold_to_prior(config.teacher_weight * debiased + support * evidence)
    if class_prior is not None:  # It has shown the prompts' bias, which the plain logits would bring back.
        return logits
    class_size = min(num_images / num_classes, config.max_class_size)
    weight = config.zero_shot_weight * (1 - unsteadiness) ** 2 / class_size**config.zero_shot_decay
    return logits + weight * zero_shot.log_softmax(dim=1)


def match_names(probs: Tensor, teacher: Tensor, votes: Tensor) -> Tensor:
    """For each class, the column of `probs` that should have its name: the matching that the teacher likes best.

    No prompt's bias changes that matching. Where two names are all but synonyms, the teacher's means tie, and the
    [N, K] `votes` decide.
    """
    used = probs.argmax(dim=1).unique()
    scores = class_means((teacher + votes)[:, used], probs[:, used])
    _, clusters = linear_sum_assignment(scores.T.cpu(), maximize=True)
    return torch.arange(probs.shape[1], device=probs.device).index_put((used,), used[clusters.tolist()])


def structure(embedding: Embedding, graph: KnnGraph, probs: Tensor, config: SolverConfig) -> Tensor:
    """The [N, K] evidence of the mixture and of label propagation, given the other images' `probs`."""
    widths = [max(round(share * embedding.points.shape[1]), 1) for share in config.component_shares]
    subspaces = [F.normalize(embedding.points[:, :width], dim=1) for width in widths]
    cosines = torch.stack([class_cosines(points, probs, config.covariance_shrinkage) for points in subspaces])
    return config.mixture_weight * cosines.mean(dim=0) + config.graph_weight * graph.propagate(probs)


def structure_support(num_images: int, num_classes: int, config: SolverConfig) -> float:
    """The weight of `structure`, from 0 to 1. With few images a class, a neighbour is seldom of the same one."""
    return 1 / (1 + (config.min_class_size * num_classes / num_images) ** 2)


def disagreement(graph: KnnGraph, labels: Tensor) -> float:
    """The share of the graph's weight that joins images of different labels."""
    return float((graph.weights * (labels[graph.indices] != labels[:, None])).sum() / len(labels))


def class_means(values: Tensor, probs: Tensor) -> Tensor:
    """The [K, d] mean of the [N, d] values in each class, shrunk toward 0 by one image."""
    return probs.T @ values / (probs.sum(dim=0)[:, None] + 1)


def standardize(logits: Tensor) -> Tensor:
    """The logits in units of how much they vary from image to image, with rows of mean 0."""
    centred = logits - logits.mean(dim=1, keepdim=True)
    # The floor is for images that all get the same logits.
    return centred / torch.maximum((centred - centred.mean(dim=0)).std(), 0.01 * centred.std()).clamp(min=1e-12)


def z_scores(teacher: Tensor) -> Tensor:
    """Each class's logits at mean 0 and variance 1, which removes a prompt's bias if classes are equally frequent."""
    return (teacher - teacher.mean(dim=0)) / teacher.std(dim=0).clamp(min=1e-3)


def sinkhorn(logits: Tensor, masses: Tensor, sizes: Tensor, strength: float, iterations: int) -> Tensor:
    """Add class offsets that draw the class sizes toward `sizes`. Below strength 1 this is unbalanced transport."""
    kernel = logits.softmax(dim=1)
    scaling = torch.ones_like(sizes)
    for _ in range(iterations):
        found = scaling * ((masses / (kernel @ scaling)) @ kernel)
        # Half an image on each side bounds the offset of a class that nothing resembles.
        scaling = (scaling * (sizes + 0.5) / (found + 0.5)) ** strength
    return logits + scaling.log()


def prompt_bias(teacher: Tensor, probs: Tensor, pseudo_count: float) -> Tensor:
    """The [K] level that each class's logit has on the images of the other classes.

    The other classes weigh alike whatever their size, so the estimate does not depend on how skewed the set is.
    """
    weights = probs / (probs.sum(dim=0) + pseudo_count)
    of_others = weights.sum(dim=1, keepdim=True) - weights
    return (of_others * teacher).sum(dim=0) / (of_others.sum(dim=0) + 1)


def class_cosines(points: Tensor, probs: Tensor, shrinkage: float) -> Tensor:
    """The [N, K] cosine between each point and each class's mean, once the within-class covariance is whitened.

    A point is left out of its own class's mean, or it would confirm whatever label it has.
    """
    num_images, width = points.shape
    sums = probs.T @ points
    scatter = points.T @ points - sums.T @ (sums / (probs.sum(dim=0)[:, None] + 1))
    ridge = (shrinkage + width / num_images) * scatter.trace() / width + 1e-6
    factor = torch.linalg.cholesky(scatter + ridge * torch.eye(width, device=points.device))
    white = F.normalize(torch.linalg.solve_triangular(factor.T, points, upper=True, left=False), dim=1)
    sums = probs.T @ white
    dots = white @ sums.T
    squared_norms = sums.square().sum(dim=1) - 2 * probs * dots + probs.square()
    # The 1 stands for an image in a random direction, so that an almost empty class attracts nothing.
    return (dots - probs) / (squared_norms + 1).sqrt()
