"""Finding, without labels, the images that are of none of the classes. docs/methods.md says how well it works."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.models.heads import logit_margin
from sffda.solvers.embedding import EmbeddingConfig, embed
from sffda.solvers.graph_mixture import SolverConfig, build_graph
from sffda.solvers.linear_head import fit_probe
from sffda.solvers.neighbours import KnnGraph, group_means
from sffda.solvers.problem import Problem


@dataclass(frozen=True)
class OpenSetConfig:
    """The constants of `find_unknown`. None depends on the scale of the logits.

    Attributes:
        smoothing: The share of an image's logits that comes from its neighbours, in each of `smoothing_steps`.
        anchor_share: A class's anchors are its best images: this share of the mean class size.
        min_contrast: No class's contrast counts as less than this share of the median, as an absent class's would.
        max_typicality: An unknown image is less typical than this,
        deviations: and lies at least so many standard deviations between neighbours below the anchors.
        one_view_deviations: Without a second view, neighbours share the backbone's errors and so differ less.
    """

    smoothing: float = 0.7
    smoothing_steps: int = 3
    anchor_share: float = 0.3
    min_contrast: float = 0.7
    max_typicality: float = 0.6
    deviations: float = 4.5
    one_view_deviations: float = 6.5


DEFAULTS = OpenSetConfig()


def find_unknown(problem: Problem, expected: bool = False, config: OpenSetConfig = DEFAULTS) -> Tensor:
    """Which images are unknown. If many are `expected`, they are the less typical of two groups."""
    classes = problem.zero_shot.shape[1]
    embedding = embed(problem.views, classes, EmbeddingConfig())
    if len(embedding.points) < 3:
        return torch.zeros_like(embedding.groups, dtype=torch.bool)
    graph = build_graph(embedding, classes, SolverConfig())
    scores, noise = typicality(group_means(problem.zero_shot, embedding.groups), graph, config)
    deviations = config.deviations if len(problem.views) > 1 else config.one_view_deviations
    border = two_means(scores) if expected else min(config.max_typicality, 1 - deviations * noise)
    return (scores < border)[embedding.groups]


def typicality(zero_shot: Tensor, graph: KnnGraph, config: OpenSetConfig) -> tuple[Tensor, float]:
    """Each image's best logit, from 0 at the other classes' anchors to 1 at that class's own, and its noise."""
    num_images, num_classes = zero_shot.shape
    smoothed = logits = zero_shot - zero_shot.mean(dim=1, keepdim=True)
    for _ in range(config.smoothing_steps):
        smoothed = logits.lerp(graph.propagate(smoothed), config.smoothing)
    anchors = smoothed.topk(max(round(config.anchor_share * num_images / num_classes), 2), dim=0).indices
    levels = F.embedding_bag(anchors.T, smoothed, mode="mean")
    background = (levels.sum(dim=0) - levels.diagonal()) / (num_classes - 1)
    contrast = levels.diagonal() - background
    contrast = contrast.clamp(min=config.min_contrast * contrast.median().clamp(min=1e-6))
    scores, classes = ((smoothed - background) / contrast).max(dim=1)
    noise = ((logits - graph.propagate(logits)) / contrast).gather(1, classes[:, None]).std()
    return scores, float(noise)


def fit_rejection(embeddings: Tensor, logits: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and threshold of a `Rejection` that gives these answers one image at a time.

    It starts from a threshold on the logit margin, which also serves for unknown images that the set lacks.
    """
    margins = logit_margin(logits)
    threshold = margins.quantile(unknown.float().mean())
    start = F.pad((threshold - margins)[:, None], (1, 0))
    weight, bias = fit_probe(embeddings, F.one_hot(unknown.long(), 2).float(), start)
    return weight[1] - weight[0], bias[0] - bias[1] - threshold


def two_means(values: Tensor) -> Tensor:
    """The border between the two groups that fit the values best."""
    ordered = values.double().sort().values
    count = len(values)
    if count < 2:
        return values.min()
    sizes = torch.arange(1, count)
    sums = ordered.cumsum(dim=0)[:-1]
    low = sums / sizes
    high = (ordered.sum() - sums) / (count - sizes)
    best = (sizes * (count - sizes) * (high - low) ** 2).argmax()
    return ((low[best] + high[best]) / 2).float()
