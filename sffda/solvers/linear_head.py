"""Turning labels for one set of images into a head that classifies new ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

ZERO_SHOT_WEIGHT = 1.75  # Less learns the set better, and forgets the classes that it lacks.
BISECTIONS = 12


def fit_linear_head(embeddings: Tensor, logits: Tensor, zero_shot: Tensor) -> tuple[Tensor, Tensor]:
    """A [K, d] weight and a [K] bias that give the [N, d] embeddings the answers of their [N, K] logits.

    It is a logistic regression that is held near the [K, d] `zero_shot` weight, so that a class of which the set has
    few images, or none, can still be recognised. Its temperature then gives it the mean score of the logits.
    """
    start = ZERO_SHOT_WEIGHT * zero_shot
    answers = F.one_hot(logits.argmax(dim=1), logits.shape[1]).float()
    change, bias = fit_probe(embeddings, answers, embeddings @ start.T, min_spread=0.1)
    scale = scale_for(F.linear(embeddings, start + change, bias), _mean_score(logits))
    return scale * (start + change), scale * bias


def _mean_score(logits: Tensor) -> float:
    return float(logits.softmax(dim=1).amax(dim=1).mean())


def scale_for(logits: Tensor, mean_score: float) -> float:
    """The factor, up to 1, that brings the logits down to this mean score."""
    low = 0.0
    high = 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if _mean_score(middle * logits) < mean_score:
            low = middle
        else:
            high = middle
    return high


def fit_probe(
    features: Tensor, probs: Tensor, start: Tensor | float = 0.0, min_spread: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The [K, d] weight and [K] bias whose logits, added to `start`, give [N, d] features their [N, K] `probs`."""
    centre = features.mean(dim=0)
    scale = 4 / (features - centre).square().sum(dim=1).mean().sqrt().clamp(min=min_spread)
    change = _logistic_change(
        F.pad(scale * (features - centre), (0, 1), value=1.0), torch.zeros_like(probs) + start, probs
    )
    return scale * change[:, :-1], change[:, -1] - scale * change[:, :-1] @ centre


@torch.enable_grad()
def _logistic_change(inputs: Tensor, before: Tensor, probs: Tensor) -> Tensor:
    change = inputs.new_zeros(before.shape[1], inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(before + inputs @ change.T, probs) + 0.15 * change.square().sum() / len(inputs)
        value.backward()
        return value

    optimizer.step(loss)
    return change.detach()
