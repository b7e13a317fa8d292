"""Whether new labels are better than zero-shot's, and which classes look mixed up. No true label is needed."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.solvers.embedding import Embedding
from sffda.solvers.graph_mixture import standardize
from sffda.solvers.neighbours import KnnGraph, group_means
from sffda.solvers.problem import Problem, Solution

type Verdict = Literal["helped", "hurt", "unclear", "unchanged"]


@dataclass(frozen=True)
class VerdictConfig:
    """The constants of `judge` and `mixed_up_classes`.

    Attributes:
        helped: The `evidence` above which the new labels are called better.
        hurt: The `evidence` below which they are called worse.
        min_accuracy: Below this estimated accuracy the teacher is too poor a witness for "helped".
        with_labels: The z-statistic beyond which given labels settle it.
        skipped_per_class_size: The nearest neighbours that the witness skips, as a share of the mean class size.
        teacher_weight: Turns standardised zero-shot logits into probabilities.
        rare_class_floor: Added to each class's share of the votes, as a part of an even share, before dividing by it.
        max_images: The witness's errors are partly systematic, so images beyond this many add no certainty.
        mixed_up_share: Two classes look mixed up if this share of their images' edges joins one to the other.
        pseudo_count: Images without such edges that are added to each pair, so that tiny classes are not reported.
    """

    helped: float = 2.5
    hurt: float = -3.0
    min_accuracy: float = 40.0
    with_labels: float = 2.0
    skipped_per_class_size: float = 0.4
    teacher_weight: float = 2.0
    rare_class_floor: float = 0.02
    max_images: int = 600
    mixed_up_share: float = 0.08
    pseudo_count: float = 5.0


DEFAULTS = VerdictConfig()


def judge(labels: Tensor, problem: Problem, solution: Solution, config: VerdictConfig = DEFAULTS) -> Verdict:
    """Compare any method's [N] labels with zero-shot's.

    Of `solution`, only the neighbours, the estimated accuracy and the cross-validation of any given labels are read.
    """
    zero_shot = problem.zero_shot.argmax(dim=1)
    if torch.equal(labels, zero_shot):
        return "unchanged"
    found = evidence(labels, problem.zero_shot, solution.embedding, config)
    helped = found > config.helped and solution.estimated_accuracy.value >= config.min_accuracy
    if problem.labels is None:
        return "helped" if helped else "hurt" if found < config.hurt else "unclear"
    # The witness is zero-shot's own, so given labels outrank it. This is McNemar's test on them.
    given = problem.labels[list(solution.cross_validated)]
    ours = given.new_tensor(list(solution.cross_validated.values())) == given
    theirs = zero_shot[list(solution.cross_validated)] == given
    found = float((ours.sum() - theirs.sum()) / (ours != theirs).sum().clamp(min=1).sqrt())
    if abs(found) > config.with_labels:
        return "helped" if found > 0 else "hurt"
    return "helped" if helped else "unclear"


def evidence(labels: Tensor, zero_shot_logits: Tensor, embedding: Embedding, config: VerdictConfig) -> float:
    """A paired z-statistic: how much more a witness agrees with `labels` than with zero-shot.

    The witness is the zero-shot vote of each image's farther neighbours, to which the solver gives little weight. It
    sees neither the image's own logits nor any of the solver's answers. It would side with the teacher's bias, so
    that is removed in two ways that err differently: by dividing by each class's votes, and by centring its logits.
    """
    groups = embedding.groups
    num_points, listed = embedding.neighbours.shape
    num_classes = zero_shot_logits.shape[1]
    if listed < 2:
        return 0.0
    skipped = min(max(int(config.skipped_per_class_size * num_points / num_classes), 1), listed // 2)
    farther = embedding.neighbours[:, skipped : 2 * skipped]
    teacher = config.teacher_weight * standardize(group_means(zero_shot_logits.float(), groups))
    votes = F.embedding_bag(farther, teacher.softmax(dim=1), mode="mean")
    rescaled = F.normalize(votes / (votes.mean(dim=0) + config.rare_class_floor / num_classes), p=1, dim=1)
    centred = F.embedding_bag(farther, (teacher - teacher.mean(dim=0)).softmax(dim=1), mode="mean")
    witness = (rescaled + centred) / 2
    differences = witness[groups, labels] - witness[groups, zero_shot_logits.argmax(dim=1)]
    # Near-duplicates are one observation.
    differences = group_means(differences[:, None], groups)
    statistic = float(differences.sum() / differences.norm().clamp(min=1e-9))
    return statistic * min(config.max_images / num_points, 1) ** 0.5


def mixed_up_classes(
    labels: Tensor, num_classes: int, groups: Tensor, graph: KnnGraph, config: VerdictConfig = DEFAULTS
) -> list[tuple[int, int, float]]:
    """Pairs of classes whose images are often one another's neighbours, with that share, largest first.

    It finds classes with no clear border between them. It cannot see two clean clusters whose names are swapped.
    """
    members = group_means(F.one_hot(labels, num_classes).float(), groups)
    edges = members.T @ graph.propagate(members)
    sizes = members.sum(dim=0)
    shares = ((edges + edges.T) / (sizes + sizes[:, None] + config.pseudo_count)).triu(diagonal=1)
    pairs = (shares >= config.mixed_up_share).nonzero().tolist()
    return sorted(((first, second, float(shares[first, second])) for first, second in pairs), key=lambda pair: -pair[2])
