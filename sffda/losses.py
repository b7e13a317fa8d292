"""The losses as pure functions. B is the batch size, K the number of classes and d the feature width.

`form="paper"` is an equation as printed. `form="code"` is the same loss as the authors' earlier code (ImCapDA)
computes it; docs/methods.md lists the differences.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Form = Literal["code", "paper"]


def contrastive_loss(images: Tensor, captions: Tensor, temperature: float | Tensor) -> Tensor:
    """Symmetric InfoNCE between matching rows of two [B, d] sets of unit vectors (Eq. 4 and 5)."""
    logits = images @ captions.T / temperature
    matches = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2


def self_training_loss(student: Tensor, teacher: Tensor, threshold: float, form: Form = "code") -> Tensor:
    """Cross-entropy on the teacher's labels where its confidence reaches γ (Eq. 8). Both are [B, K] logits.

    The paper averages over the batch and the code over the confident images.
    """
    confidence, labels = teacher.detach().softmax(dim=1).max(dim=1)
    confident = confidence >= threshold
    total = (F.cross_entropy(student, labels, reduction="none") * confident).sum()
    return total / (confident.sum().clamp(min=1) if form == "code" else len(student))


def gini_impurity(probabilities: Tensor, form: Form = "code") -> Tensor:
    """G(P) of each row of [B, K] probabilities.

    The code divides each square by its class's total over the batch, which favours classes of equal size.
    """
    squares = probabilities.square()
    if form == "code":
        squares = squares / probabilities.detach().sum(dim=0).clamp(min=1e-12)
    return 1 - squares.sum(dim=1)


def agreement(student: Tensor, teacher: Tensor, form: Form = "code") -> Tensor:
    """The coefficient coe of each row of [B, K] logits, without gradient.

    It is exp(-KL(student ‖ teacher)) in the paper and exp(-KL(teacher ‖ student)) in the code.
    """
    first, second = (teacher, student) if form == "code" else (student, teacher)
    return divergence(first.detach(), second.detach()).neg().exp()


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first ‖ second) for each row of [B, K] logits. Between two teachers, its mean is Eq. 18."""
    first = first.log_softmax(dim=1)
    second = second.log_softmax(dim=1)
    return (first.exp() * (first - second)).sum(dim=1)


def staleness(fresh: Tensor, used: Tensor) -> Tensor:
    """The mean cosine distance between two [K, d] sets of unit anchors (Eq. 17)."""
    return (fresh - used).square().sum(dim=1).mean() / 2  # 1 - cosine would lose the digits that matter


def cmkd_loss(
    student: Tensor, teacher: Tensor, alpha: float = 0.25, beta: float = 0.025, form: Form = "code"
) -> Tensor:
    """Dynamic cross-modal knowledge distillation between two sets of [B, K] logits (Eq. 9).

    The paper's form is a mean over the batch. The code's is a sum, and its mixture sends no gradient to the teacher.
    """
    agrees = agreement(student, teacher, form)
    student = student.softmax(dim=1)
    teacher = teacher.softmax(dim=1)
    mixture = (student + (teacher.detach() if form == "code" else teacher)) / 2
    task = agrees * gini_impurity(student, form)
    distillation = (1 - agrees) * gini_impurity(mixture, form)
    each = alpha * (task + distillation) + beta * gini_impurity(teacher, form)
    return each.sum() if form == "code" else each.mean()


def distillation_ramp(progress: float | Tensor) -> Tensor:
    """The code's factor on Eq. 9 as training goes from 0 to 1: it rises from 0 to 0.46."""
    return 2 * torch.as_tensor(progress).sigmoid() - 1


def discrepancy(student: Tensor, teacher: Tensor) -> Tensor:
    """Ψ for each row of [B, K] logits (Eq. 14). It is at most 1, and is 1 wherever the two disagree."""
    student = student.double().softmax(dim=1)
    teacher = teacher.double().softmax(dim=1)
    first, second = teacher.topk(2).values.T
    ratio = 2 * (student - teacher).square().sum(dim=1) / (first - second).square()
    return torch.where(first > second, ratio.clamp(max=1), 1).float()


def diversity_loss(logits: Tensor, marginal: Tensor) -> Tensor:
    """KL from the whole set's [K] mean prediction to the uniform one (DPC's Eq. 8).

    In the gradient, the batch's [B, K] logits stand in for the set.
    """
    of_batch = logits.softmax(dim=1).mean(dim=0)
    mean = marginal + (of_batch - of_batch.detach())
    return (mean * (len(mean) * mean).clamp(min=1e-12).log()).sum()


def effective_classes(shares: Tensor) -> float:
    """How many classes of equal size would have the entropy of these [K] shares."""
    return float(torch.special.entr(shares).sum().exp())
