"""Activation maps: where in an image a model finds a class. Each is [B, side, side], scaled to run from 0 to 1."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.models.stock import ClassifierTower
from sffda.models.towers import Stem, VisionTower


def as_grid(hidden: Tensor) -> Tensor:
    """[B, w, side, side], from that or from [B, L, w] tokens, of which any that come before the patches are dropped."""
    if hidden.ndim == 4:
        return hidden.float()
    side = isqrt(hidden.shape[1])
    return hidden[:, -side * side :].float().transpose(1, 2).unflatten(2, (side, side))


def scaled(maps: Tensor) -> Tensor:
    maps = maps - maps.amin(dim=(1, 2), keepdim=True)
    return maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)


def grad_cam(hidden: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Selvaraju et al., 2017: each channel of `hidden`, weighted by the mean gradient of its image's label."""
    (gradient,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), hidden)
    return scaled((as_grid(gradient).mean(dim=(2, 3), keepdim=True) * as_grid(hidden.detach())).sum(dim=1).relu())


@torch.enable_grad()
def tower_grad_cam(tower: VisionTower, pixels: Tensor, head: Callable[[Tensor], Tensor], labels: Tensor) -> Tensor:
    """Grad-CAM at the last block's input. In CLIP, that block's patch outputs reach nothing and get no gradient."""
    with torch.no_grad():
        stem = tower.advance(pixels, len(tower.blocks) - 1)
    hidden = stem.hidden.float().requires_grad_()
    return grad_cam(hidden, head(tower.encode(Stem(hidden, stem.depth))).log_softmax(dim=1), labels)


def traced(tower: ClassifierTower, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The input of a classifier's last block, and its logits. Only the way between the two keeps a graph."""
    found = []

    def start_tracing(block: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        torch.set_grad_enabled(True)  # until `no_grad` below ends
        found.append(inputs[0].detach().requires_grad_())
        return found[0], *inputs[1:]

    with torch.no_grad(), tower.blocks[-1].register_forward_pre_hook(start_tracing):
        logits = tower.encode(pixels)
    return found[0], logits


def patch_similarity(tower: VisionTower, last: Stem, texts: Tensor) -> Tensor:
    """The cosine between each patch, after all of the blocks, and its image's [B, d] text."""
    with tower.autocast():
        patches = as_grid(tower.project_patches(last.hidden))
    return scaled(torch.einsum("bdhw,bd->bhw", F.normalize(patches, dim=1), texts))
