"""Captions as a second teacher. N is the number of images and K of classes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.solvers.graph_mixture import SolverConfig, prompt_bias


@dataclass(frozen=True)
class CaptionConfig:
    """The constants of `mix_captions`.

    Attributes:
        weight: The captions' share of the teacher, if they are used.
        min_odds_ratio: Below this `_odds_ratio` to zero-shot, they are not.
        tie_break: How firmly the answers without captions keep a name that the new teacher is unsure of.
        smoothing: What is added to a share of agreement, and to its complement, before the odds are taken.
    """

    weight: float = 0.7
    min_odds_ratio: float = 0.4
    tie_break: float = 0.5
    smoothing: float = 0.02


def caption_logits(captions: Tensor, anchors: Tensor) -> Tensor:
    """Each of the [N, d] captions as a sum of the [K, d] class anchors, by ridge regression.

    Plain cosines would credit a caption to every class with a similar name.
    """
    anchors = F.normalize(anchors, dim=1)
    centre = anchors.mean(dim=0)
    anchors = anchors - centre
    scatter = anchors.T @ anchors
    ridge = scatter.trace() / len(anchors) * torch.eye(len(scatter), device=scatter.device)
    return (captions - centre) @ torch.linalg.solve(scatter + ridge, anchors.T)


def mix_captions(zero_shot: Tensor, captions: Tensor, probs: Tensor, config: CaptionConfig) -> Tensor | None:
    """The teacher that both [N, K] logits make, if the captions are worth it. An image without a caption has NaN.

    `probs` are the solver's answers without captions. Captions that agree with them far less often than zero-shot does
    are the poorer witness, and are left out.
    """
    rows = captions[:, 0].isfinite()
    if rows.sum() < 2:
        return None
    seen = _centred(zero_shot[rows])
    read = _centred(captions[rows])
    read = _centred(read - prompt_bias(read, probs[rows], SolverConfig.pseudo_count))
    read *= (seen - seen.mean(dim=0)).std() / (read - read.mean(dim=0)).std().clamp(min=1e-6)
    if _odds_ratio(read, seen, probs[rows].argmax(dim=1), config.smoothing) < config.min_odds_ratio:
        return None
    return _centred(zero_shot).index_put((rows,), seen.lerp(read, config.weight))


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)


def _odds_ratio(first: Tensor, second: Tensor, labels: Tensor, smoothing: float) -> float:
    """The odds that the first logits give an image its label, over those of the second."""
    shares = (float((logits.argmax(dim=1) == labels).float().mean()) for logits in (first, second))
    ours, theirs = ((share + smoothing) / (1 - share + smoothing) for share in shares)
    return ours / theirs
