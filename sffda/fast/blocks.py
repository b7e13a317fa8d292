"""Transformer blocks of CLIP and SigLIP, computed only for the tokens that can reach the embedding.

B is the number of sequences, L their length and w the tower's width.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sffda.fast.kernels import attention, compute_dtype, feed_forward, linear
from sffda.hardware import to_device

type Affine = tuple[Tensor, Tensor]  # a weight and a bias


class Grid:
    """Sequences in which every token sees every other. `pooled` is the position that becomes the embedding."""

    causal = False
    padding: Tensor | None = None  # [B, 1, L]: the positions that the pooled token does not see

    def __init__(self, pooled: int = 0) -> None:
        self.pooled = pooled

    def pack(self, hidden: Tensor) -> Tensor:
        """From [B, L, w] to the tokens that are computed."""
        return hidden

    def unpack(self, tokens: Tensor) -> Tensor:
        """From the computed tokens back to [B, L, w]."""
        return tokens

    def pick(self, tokens: Tensor) -> Tensor:
        """The pooled token of each sequence, as [B, w]."""
        return tokens[:, self.pooled]


class CausalGrid(Grid):
    """Causal texts, each pooled at its own end."""

    causal = True

    def __init__(self, ends: Tensor, length: int) -> None:
        self.ends = ends
        self.padding = torch.arange(length, device=ends.device) > ends[:, None, None]

    def pick(self, tokens: Tensor) -> Tensor:
        return tokens[torch.arange(len(tokens), device=tokens.device), self.ends]


class PrefixTree(Grid):
    """Causal texts. A token depends on its prefix alone, so each distinct prefix is computed once, and no padding."""

    causal = True

    def __init__(self, input_ids: Tensor, ends: Tensor, device: torch.device) -> None:
        length = int(ends.max()) + 1
        children: dict[tuple[int, int], int] = {}
        firsts: list[int] = []
        paths = []
        for row, (tokens, end) in enumerate(zip(input_ids.tolist(), ends.tolist(), strict=True)):
            node = -1
            path = []
            for column, token in enumerate(tokens[: end + 1]):
                node = children.setdefault((node, token), len(children))
                if node == len(firsts):
                    firsts.append(row * length + column)
                path.append(node)
            paths.append(path + [node] * (length - len(path)))
        self.firsts = to_device(torch.tensor(firsts), device)
        self.paths = to_device(torch.tensor(paths), device)
        self.padding = to_device(torch.arange(length) > ends[:, None, None], device)

    def pack(self, hidden: Tensor) -> Tensor:
        return hidden[:, : self.paths.shape[1]].flatten(0, 1).index_select(0, self.firsts)

    def unpack(self, tokens: Tensor) -> Tensor:
        # A shared token sums the gradients of many texts, which needs more digits than bf16 has.
        precise = tokens.float() if tokens.requires_grad else tokens
        return precise.index_select(0, self.paths.flatten()).unflatten(0, self.paths.shape)

    def pick(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.paths[:, -1])


def run_block(block: Any, hidden: Tensor, grid: Grid) -> Tensor:
    """One block, for all of the grid's packed tokens."""
    layer = block.self_attn
    normed = block.layer_norm1(hidden).to(compute_dtype(hidden))  # cast once for three products
    query, key, value = (
        grid.unpack(linear(part, normed)).unflatten(-1, (layer.num_heads, -1)).transpose(1, 2)
        for part in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    context = attention(query, key, value, layer.dropout if layer.training else 0.0, grid.causal)
    return _finish(block, hidden, grid.pack(context.transpose(1, 2).flatten(2)))


def run_last_block(block: Any, hidden: Tensor, grid: Grid) -> Tensor:
    """One block, for the pooled tokens alone: [B, w]."""
    layer = block.self_attn
    if type(layer.v_proj) is not nn.Linear:  # An adapter is not in the weight that the short cut reads.
        return grid.pick(run_block(block, hidden, grid))
    normed = block.layer_norm1(hidden)
    query = linear(layer.q_proj, grid.pick(normed)).unflatten(-1, (layer.num_heads, -1))
    to_key, to_value = ((part.weight, part.bias) for part in (layer.k_proj, layer.v_proj))
    return _finish(block, grid.pick(hidden), attend_once(query, grid.unpack(normed), to_key, to_value, grid.padding))


def attend_value_to_value(block: Any, hidden: Tensor) -> Tensor:
    """A block's attention alone, with the values as queries and keys, so that a token keeps to those like it."""
    layer = block.self_attn
    value = linear(layer.v_proj, block.layer_norm1(hidden)).unflatten(-1, (layer.num_heads, -1)).transpose(1, 2)
    return linear(layer.out_proj, attention(value, value, value, 0.0, False).transpose(1, 2).flatten(2))


def attend_once(
    query: Tensor, tokens: Tensor, to_key: Affine, to_value: Affine, masked: Tensor | None = None
) -> Tensor:
    """Attention from one [B, heads, w / heads] query to [B, L, w] tokens, without making their keys or values.

    The key projection is applied to the query, and the value projection to the tokens' weighted mean.
    """
    heads, size = query.shape[1:]
    (key_weight, key_bias) = to_key
    (value_weight, value_bias) = to_value
    query = query * size**-0.5
    tokens = tokens.to(compute_dtype(tokens))
    scores = torch.einsum("bhe,hew->bhw", query, key_weight.view(heads, size, -1)) @ tokens.transpose(1, 2)
    scores = scores + (query * key_bias.view(heads, size)).sum(dim=-1, keepdim=True)
    if masked is not None:
        scores = scores.masked_fill(masked, -torch.inf)
    means = scores.softmax(dim=-1) @ tokens
    return torch.einsum("bhw,hew->bhe", means, value_weight.view(heads, size, -1)).flatten(1) + value_bias


def _finish(block: Any, hidden: Tensor, context: Tensor) -> Tensor:
    hidden = hidden + linear(block.self_attn.out_proj, context)
    return hidden + feed_forward(block.mlp, block.layer_norm2(hidden))
