"""Activation maps: where in an image a model finds a class. Each is [B, side, side]."""

from collections.abc import Callable
from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.encoders.base import Activations
from sffda.encoders.stock import ClassifierEncoder
from sffda.fast.towers import FastImageEncoder


def as_grid(hidden: Tensor) -> Tensor:
    """[B, w, side, side], from that, [B, side, side, w] or [B, L, w]. Tokens before the patches are dropped."""
    if hidden.ndim == 4:
        return (hidden if hidden.shape[2] == hidden.shape[3] else hidden.permute(0, 3, 1, 2)).float()
    side = isqrt(hidden.shape[1])
    return hidden[:, -side * side :].float().transpose(1, 2).unflatten(2, (side, side))


def scaled(maps: Tensor) -> Tensor:
    """Each map, stretched to run from 0 to 1."""
    maps = maps - maps.amin(dim=(1, 2), keepdim=True)
    return maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)


def grad_cam(hidden: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Grad-CAM (Selvaraju et al., 2017), element by element: the positive products of `hidden` and its gradient.

    The original sums signed products. A layer norm makes a token's gradient orthogonal to the token, so in a
    transformer those cancel, and what is left marks the background as often as the object.
    """
    (gradient,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), hidden)
    return scaled((as_grid(gradient) * as_grid(hidden.detach())).relu().sum(dim=1))


@torch.enable_grad()
def tower_grad_cam(tower: FastImageEncoder, pixels: Tensor, head: Callable[[Tensor], Tensor], labels: Tensor) -> Tensor:
    with torch.no_grad():
        local = tower.advance(pixels, tower.local_depth)
    hidden = local.hidden.float().requires_grad_()
    logits = head(tower.encode(Activations(hidden, local.depth)))
    return grad_cam(hidden, logits - logits.mean(dim=1, keepdim=True), labels)


def traced(tower: ClassifierEncoder, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The activations at a classifier's last block, and its logits. Only the way between the two keeps a graph.

    Tokens are taken before the block, because after it a class token may be all that is read. A feature map is taken
    after it, because a block with a stride gives its input a chequered gradient.
    """
    found: list[Tensor] = []

    def trace(hidden: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # until `no_grad` below ends
        found.append(hidden.detach().requires_grad_())
        return found[0].clone()  # which the next layer may overwrite

    block = tower.blocks[-1]
    with (
        torch.no_grad(),
        block.register_forward_pre_hook(
            lambda _, inputs: (trace(inputs[0]), *inputs[1:]) if inputs[0].ndim == 3 else None
        ),
        block.register_forward_hook(lambda _, inputs, output: None if found else trace(output)),
    ):
        logits = tower.encode(pixels)
    return found[0], logits


def patch_similarity(patches: Tensor, texts: Tensor) -> Tensor:
    """The cosine between each of the [B, L, d] patches and its image's [B, d] text."""
    return torch.einsum("bdhw,bd->bhw", F.normalize(as_grid(patches), dim=1), texts)
