"""The default's solver: embed, solve without labels, calibrate, and then learn from any labels."""

from dataclasses import dataclass, field

import torch

from sffda.solvers.calibration import CalibrationConfig, calibrate, confidence_signals, estimate_accuracy
from sffda.solvers.captions import CaptionConfig, mix_captions
from sffda.solvers.embedding import Embedding, EmbeddingConfig, embed
from sffda.solvers.few_labels import FewLabelsConfig, learn
from sffda.solvers.graph_mixture import SolverConfig, build_graph, mean_field
from sffda.solvers.neighbours import group_means
from sffda.solvers.problem import Problem, Solution


@dataclass(frozen=True)
class Config:
    """Every constant of `solve`.

    Attributes:
        min_images: With fewer distinct images there is no structure to learn from, and zero-shot is kept.
    """

    embedding: EmbeddingConfig = field(default_factory=EmbeddingConfig)
    solver: SolverConfig = field(default_factory=SolverConfig)
    calibration: CalibrationConfig = field(default_factory=CalibrationConfig)
    captions: CaptionConfig = field(default_factory=CaptionConfig)
    few_labels: FewLabelsConfig = field(default_factory=FewLabelsConfig)
    min_images: int = 3


DEFAULTS = Config()


@torch.no_grad()
def solve(problem: Problem, config: Config = DEFAULTS, embedding: Embedding | None = None) -> Solution:
    """Refine the zero-shot logits, on their device. `embedding` is that of an earlier solution for these images."""
    logits = problem.zero_shot
    present = torch.ones_like(logits[0], dtype=torch.bool) if problem.class_prior is None else problem.class_prior > 0
    class_prior = None if problem.class_prior is None else problem.class_prior[present]
    classes = int(present.sum())
    embedding = embedding or embed(problem.views, classes, config.embedding)
    graph = build_graph(embedding, classes, config.solver)
    distinct = group_means(logits[:, present], embedding.groups)
    teacher = None
    if len(distinct) < config.min_images or classes < 2:
        found = (distinct if class_prior is None else distinct + class_prior.log()).softmax(dim=1)
    else:
        refined = mean_field(embedding, graph, distinct, class_prior, config.solver)
        answers = refined.softmax(dim=1)
        if problem.captions is not None:
            captions = problem.captions[:, present]
            teacher = mix_captions(logits[:, present], captions, answers[embedding.groups], config.captions)
        if teacher is not None:
            distinct = group_means(teacher, embedding.groups)
            refined = mean_field(
                embedding, graph, distinct, class_prior, config.solver, config.captions.tie_break * answers
            )
        found = calibrate(refined, confidence_signals(refined, distinct, graph, config.calibration), config.calibration)
    probs = torch.zeros_like(logits)
    probs[:, present] = found[embedding.groups]
    estimate = estimate_accuracy(probs.amax(dim=1), len(distinct), config.calibration)
    solution = Solution(probs, estimate, embedding, graph, used_captions=teacher is not None)
    return solution if problem.labels is None else learn(solution, problem.labels, config.few_labels)
