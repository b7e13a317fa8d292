"""Transformer blocks of CLIP and SigLIP, computed only for the tokens that can reach the embedding.

B is the number of sequences, L their length and w the tower's width.
"""

import torch
from torch import Tensor

from .kernels import Stock, attention, compute_dtype, feed_forward, linear


class Grid:
    """Sequences in which every token sees every other. `pooled` is the position that becomes the embedding."""

    causal = False
    visible: Tensor | None = None

    def __init__(self, pooled: int = 0) -> None:
        self.pooled = pooled

    def pack(self, hidden: Tensor) -> Tensor:
        """From [B, L, w] to the tokens that are computed."""
        return hidden

    def unpack(self, tokens: Tensor) -> Tensor:
        """From the computed tokens back to [B, L, w]."""
        return tokens

    def pick(self, tokens: Tensor) -> Tensor:
        """The pooled token of each sequence, as [B, 1, w]."""
        return tokens[:, self.pooled, None]


class PrefixTree(Grid):
    """Causal texts. A token depends on its prefix alone, so each distinct prefix is computed once, and no padding."""

    causal = True

    def __init__(self, input_ids: Tensor, ends: Tensor, device: torch.device) -> None:
        length = int(ends.max()) + 1
        children: dict[tuple[int, int], int] = {}
        firsts: list[int] = []
        paths = []
        for row, (tokens, end) in enumerate(zip(input_ids.tolist(), ends.tolist(), strict=True)):
            node, path = -1, []
            for column, token in enumerate(tokens[: end + 1]):
                node = children.setdefault((node, token), len(children))
                if node == len(firsts):
                    firsts.append(row * length + column)
                path.append(node)
            paths.append(path + [node] * (length - len(path)))
        self.firsts = torch.tensor(firsts).to(device, non_blocking=True)
        self.paths = torch.tensor(paths).to(device, non_blocking=True)
        self.visible = (torch.arange(length) <= ends[:, None, None, None]).to(device, non_blocking=True)

    def pack(self, hidden: Tensor) -> Tensor:
        return hidden[:, : self.paths.shape[1]].flatten(0, 1).index_select(0, self.firsts)

    def unpack(self, tokens: Tensor) -> Tensor:
        # A shared token sums the gradients of many texts, which needs more digits than bf16 has.
        precise = tokens.float() if tokens.requires_grad else tokens
        return precise.index_select(0, self.paths.flatten()).unflatten(0, self.paths.shape)

    def pick(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.paths[:, -1])[:, None]


def run_block(block: Stock, hidden: Tensor, grid: Grid) -> Tensor:
    """One block, for all of the grid's packed tokens."""
    layer, normed = block.self_attn, _normed(block, hidden)
    query, key, value = (grid.unpack(linear(part, normed)) for part in (layer.q_proj, layer.k_proj, layer.v_proj))
    return _finish(block, hidden, grid.pack(_attend(layer, query, key, value, causal=grid.causal)))


def run_last_block(block: Stock, hidden: Tensor, grid: Grid) -> Tensor:
    """One block, for the pooled tokens alone: [B, w]."""
    layer, normed = block.self_attn, _normed(block, hidden)
    key, value = (grid.unpack(linear(part, normed)) for part in (layer.k_proj, layer.v_proj))
    context = _attend(layer, linear(layer.q_proj, grid.pick(normed)), key, value, visible=grid.visible)
    return _finish(block, grid.pick(hidden), context)[:, 0]


def _normed(block: Stock, hidden: Tensor) -> Tensor:
    return block.layer_norm1(hidden).to(compute_dtype(hidden))  # cast once for three products


def _attend(
    layer: Stock, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None, causal: bool = False
) -> Tensor:
    query, key, value = (part.unflatten(-1, (layer.num_heads, -1)).transpose(1, 2) for part in (query, key, value))
    dropout = layer.dropout if layer.training else 0.0
    return attention(query, key, value, visible, dropout, causal).transpose(1, 2).flatten(2)


def _finish(block: Stock, hidden: Tensor, context: Tensor) -> Tensor:
    hidden = hidden + linear(block.self_attn.out_proj, context)
    return hidden + feed_forward(block.mlp, block.layer_norm2(hidden))
