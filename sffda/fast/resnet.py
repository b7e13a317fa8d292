"""The image tower of a ResNet CLIP, with its fixed BatchNorm folded into its convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sffda.encoders.base import Activations, count_parameters
from sffda.fast.blocks import Grid, attend_once
from sffda.fast.towers import FastImageEncoder


def _run_bottleneck(block: Any, hidden: Tensor, grid: Grid) -> Tensor:
    hidden = shortcut = hidden.contiguous(memory_format=torch.channels_last)
    if block.downsample is not None:
        shrink, convolution, norm = block.downsample
        shortcut = _normalised(convolution, norm, shrink(hidden) if block.stride > 1 else hidden)
    hidden = _relu(_normalised(block.conv1, block.bn1, hidden))
    hidden = block.avgpool(_relu(_normalised(block.conv2, block.bn2, hidden)))
    return _relu(_normalised(block.conv3, block.bn3, hidden).add_(shortcut))


def _relu(values: Tensor) -> Tensor:
    return F.leaky_relu_(values, 0.0)  # On a CPU in bf16, the backward pass of `relu` is thirty times slower.


def _normalised(convolution: Any, norm: Any, inputs: Tensor) -> Tensor:
    """`norm(convolution(inputs))`. The statistics are fixed, so the norm is folded into the convolution's weight."""
    if type(convolution) is not nn.Conv2d:
        return F.batch_norm(
            convolution(inputs), norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
        )
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = convolution.weight * scale[:, None, None, None]
    bias = norm.bias - norm.running_mean * scale
    return F.conv2d(inputs, weight, bias, convolution.stride, convolution.padding)


class ResNetVision(FastImageEncoder):
    """Its blocks are the bottlenecks, and its activations [B, w, height, width]."""

    run_block = staticmethod(_run_bottleneck)

    @property
    def tower(self) -> Any:
        return self.backbone.visual

    @property
    def blocks(self) -> Any:
        return nn.ModuleList(block for stage in range(1, 5) for block in getattr(self.tower, f"layer{stage}"))

    @property
    def entry(self) -> list[Any]:
        return [getattr(self.tower, f"{kind}{number}") for number in "123" for kind in ("conv", "bn")]

    @property
    def exit(self) -> list[Any]:
        return [self.tower.attnpool]

    @property
    def adaptable(self) -> list[Any]:
        return [layer for block in self.blocks for layer in (block.conv1, block.conv3)]

    @property
    def signature(self) -> object:
        return self.tower.attnpool.num_heads

    def operations(self, start: int | None = None) -> int:
        # Each stage has four times the weights on a quarter of the positions, so the blocks cost about the same.
        last = count_parameters(self.blocks[-1])
        return 3 * last * (self.preprocess.size // 32) ** 2 * len(self.blocks[start:])

    def prefix_size(self) -> int:
        return self.blocks[self.split].conv1.in_channels * (self.preprocess.size // 32) ** 2 if self.has_prefix else 0

    def embed(self, inputs: Tensor) -> Activations:
        hidden = inputs.to(self.device, memory_format=torch.channels_last)
        entry = self.entry
        for convolution, norm in zip(entry[::2], entry[1::2], strict=True):
            hidden = _relu(_normalised(convolution, norm, hidden))
        return Activations(self.tower.avgpool(hidden), depth=0)

    def project_patches(self, hidden: Tensor) -> Tensor:
        pool = self.tower.attnpool
        return pool.c_proj(pool.v_proj(hidden.flatten(2).transpose(1, 2)))

    def _pool(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        """Attention pooling, from the mean patch to all."""
        pool = self.tower.attnpool
        patches = self._run(blocks, hidden, grid).flatten(2).transpose(1, 2)
        tokens = torch.cat([patches.mean(dim=1, keepdim=True), patches], dim=1) + pool.positional_embedding
        query = pool.q_proj(tokens[:, 0]).unflatten(-1, (pool.num_heads, -1))
        to_key, to_value = ((layer.weight, layer.bias) for layer in (pool.k_proj, pool.v_proj))
        return pool.c_proj(attend_once(query, tokens, to_key, to_value))
