"""The towers of CLIP and SigLIP, run block by block: a frozen prefix, then a tail."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sffda.encoders.base import Activations, Encoder, Inputs
from sffda.encoders.stock import ImageEncoder, TextEncoder
from sffda.fast.blocks import (
    CausalGrid,
    Grid,
    PrefixTree,
    attend_once,
    attend_value_to_value,
    run_block,
    run_last_block,
)
from sffda.hardware import to_device


class FastEncoder(Encoder):
    """An encoder that can stop after any block, and go on from there.

    Attributes:
        run_block: The function that runs a block, which a trainer may compile.
    """

    run_block: Callable[[Any, Tensor, Grid], Tensor] = staticmethod(run_block)

    @property
    @abstractmethod
    def tower(self) -> Any:
        """The backbone's module that holds the blocks."""

    @property
    def blocks(self) -> Any:
        return self.tower.encoder.layers

    @property
    def entry(self) -> list[Any]:
        """The modules before the first block."""
        return [self.tower.embeddings]

    @property
    def signature(self) -> object:
        config = self.tower.config
        return config.model_type, config.hidden_act, config.num_attention_heads, config.layer_norm_eps

    def operations(self, start: int | None = None) -> int:
        return super().operations(start) * self._tokens // self.length

    @property
    def has_prefix(self) -> bool:
        """Whether the frozen blocks run apart. A GPU runs them again sooner than it is sent their output."""
        return self.split is not None and not self.static_shapes

    def prefix_size(self) -> int:
        return self._tokens * self.tower.config.hidden_size if self.has_prefix else 0

    def prefix_fingerprint(self) -> str:
        return self.fingerprint([*self.entry, *self.blocks[: self.split]])

    def grid(self, activations: Activations) -> Grid:
        """Which tokens see which, and which one is pooled."""
        return Grid()

    def embed(self, inputs: Tensor) -> Activations:
        """What enters the first block."""
        hidden = nn.Sequential(*self.entry)(to_device(inputs, self.device))
        return Activations(hidden.contiguous(), depth=0)  # SigLIP's is transposed, and each residual sum would stay so.

    def prefix(self, inputs: Inputs) -> Inputs:
        if self.split is None or not self.has_prefix:
            return super().prefix(inputs)
        with torch.no_grad():
            activations = self.advance(inputs, self.split)
        return replace(activations, hidden=activations.hidden.to(self.dtype))

    def advance(self, inputs: Inputs, depth: int) -> Activations:
        """Every token after the first `depth` blocks."""
        with self.autocast():
            start, grid, hidden = self._enter(inputs)
            hidden = self._run(self.blocks[start.depth : depth], hidden, grid)
            return Activations(grid.unpack(hidden), depth, start.input_ids)

    def encode(self, inputs: Inputs) -> Tensor:
        with self.autocast():
            start, grid, hidden = self._enter(inputs)
            pooled = self._pool(self.blocks[start.depth :], hidden, grid)
        return F.normalize(pooled.float(), dim=-1)

    @property
    def _tokens(self) -> int:
        return self.tower.embeddings.position_embedding.num_embeddings

    def _start(self, inputs: Inputs) -> Activations:
        assert not isinstance(inputs, dict)
        return inputs if isinstance(inputs, Activations) else self.embed(inputs)

    def _enter(self, inputs: Inputs) -> tuple[Activations, Grid, Tensor]:
        start = self._start(inputs)
        grid = self.grid(start)
        return start, grid, grid.pack(to_device(start.hidden, self.device).to(self.backbone.dtype))

    def _run(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        for block in blocks:
            if self.checkpointing and torch.is_grad_enabled():
                hidden = checkpoint(self.run_block, block, hidden, grid, use_reentrant=False)
            else:
                hidden = self.run_block(block, hidden, grid)
        return hidden

    def _pool(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        hidden = self._run(blocks[:-1], hidden, grid)
        return nn.Sequential(*self.exit)(run_last_block(blocks[-1], hidden, grid) if blocks else grid.pick(hidden))


class FastImageEncoder(FastEncoder, ImageEncoder):
    """It also gives its patch tokens, from which activation maps are drawn.

    Attributes:
        patches_find_objects: Whether a class's text is known to match best those patches that show its object.
    """

    patches_find_objects = False

    @property
    def tower(self) -> Any:
        return self.backbone.vision_model

    @property
    def local_depth(self) -> int:
        """After how many blocks a map is drawn. In CLIP, the last block's patch outputs get no gradient."""
        return len(self.blocks) - 1

    def keep_tokens(self, inputs: Inputs, tokens: Tensor) -> Activations:
        """The inputs after the frozen blocks, with only the [B, kept] `tokens` of each."""
        activations = self.advance(inputs, self.split or 0)
        return replace(activations, hidden=activations.hidden.take_along_dim(tokens[:, :, None], dim=1))

    def encode_with_patches(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The embeddings, and [B, L, d] tokens in their space."""
        last = self.advance(inputs, len(self.blocks))
        with self.autocast():
            patches = self.project_patches(last.hidden)
        return self.encode(last), patches

    @abstractmethod
    def project_patches(self, hidden: Tensor) -> Tensor:
        """From the last block's output to [B, L, d] tokens in the space of the embeddings."""


class FastTextEncoder(FastEncoder, TextEncoder):
    """Without `static_shapes`, its token ids stay on the host, where repeats are found."""

    first_word = 0  # its position, after any start token

    @property
    def tower(self) -> Any:
        return self.backbone.text_model

    def encode(self, inputs: Inputs) -> Tensor:
        if self.static_shapes:
            return super().encode(inputs)
        start = self._start(inputs)
        assert start.input_ids is not None
        distinct, rows = start.input_ids.unique(dim=0, return_inverse=True)
        positions = torch.arange(len(rows))
        firsts = rows.new_zeros(len(distinct)).scatter_reduce(0, rows, positions, "amin", include_self=False)
        hidden = start.hidden.index_select(0, to_device(firsts, start.hidden.device))
        return super().encode(Activations(hidden, start.depth, distinct)).index_select(0, to_device(rows, self.device))

    def embed(self, inputs: Tensor) -> Activations:
        input_ids = to_device(inputs, self.device) if self.static_shapes else inputs.cpu()
        return Activations(super().embed(input_ids).hidden, depth=0, input_ids=input_ids)


class ClipVision(FastImageEncoder):
    patches_find_objects = True

    @property
    def patch_tokens(self) -> range:
        return range(1, self._tokens)

    @property
    def entry(self) -> list[Any]:
        return [self.tower.embeddings, self.tower.pre_layrnorm]

    @property
    def exit(self) -> list[Any]:
        return [self.tower.post_layernorm, self.backbone.visual_projection]

    def encode_with_patches(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """CLIP's own patches match a text best on the background (CLIP Surgery, Li et al., 2023)."""
        before_last = self.advance(inputs, len(self.blocks) - 1)
        with self.autocast():
            patches = self.project_patches(attend_value_to_value(self.blocks[-1], before_last.hidden))
        return self.encode(before_last), patches

    def project_patches(self, hidden: Tensor) -> Tensor:
        return nn.Sequential(*self.exit)(hidden)


class ClipText(FastTextEncoder):
    first_word = 1

    @property
    def exit(self) -> list[Any]:
        return [self.tower.final_layer_norm, self.backbone.text_projection]

    def prefix(self, inputs: Any) -> Inputs:
        if self.static_shapes:  # No text sees what follows its end. Tensor cores take multiples of 8.
            inputs = inputs[:, : (int(self._ends(inputs).max()) + 8) // 8 * 8]
        return super().prefix(inputs)

    def grid(self, activations: Activations) -> Grid:
        ids = activations.input_ids
        assert ids is not None
        ends = self._ends(ids)
        return CausalGrid(ends, ids.shape[1]) if self.static_shapes else PrefixTree(ids, ends, self.device)

    def _ends(self, input_ids: Tensor) -> Tensor:
        end_token = self.tower.config.eos_token_id
        # OpenAI's configs say 2, which is wrong. Their end token is the vocabulary's last.
        return (input_ids if end_token == 2 else (input_ids == end_token).int()).argmax(dim=1)


class SiglipVision(FastImageEncoder):
    @property
    def patch_tokens(self) -> range:
        return range(self._tokens)

    @property
    def exit(self) -> list[Any]:
        return [self.tower.post_layernorm, self.tower.head]

    @property
    def local_depth(self) -> int:
        """Deeper, SigLIP keeps what it knows of the whole image in patches of the background."""
        return len(self.blocks) // 4

    def _pool(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        """Attention pooling, from one learned query to all patches."""
        patches = self.tower.post_layernorm(self._run(blocks, hidden, grid))
        to_query, to_key, to_value = self._projections()
        query = F.linear(self.tower.head.probe, *to_query).view(1, self.tower.head.attention.num_heads, -1)
        return self._after_attention(attend_once(query, patches, to_key, to_value))

    def project_patches(self, hidden: Tensor) -> Tensor:
        """What the pooling head would give if it attended to one patch alone."""
        return self._after_attention(F.linear(self.tower.post_layernorm(hidden), *self._projections()[2]))

    def _projections(self) -> list[tuple[Tensor, Tensor]]:
        attention = self.tower.head.attention
        return list(zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True))

    def _after_attention(self, values: Tensor) -> Tensor:
        head = self.tower.head
        pooled = head.attention.out_proj(values)
        return pooled + head.mlp(head.layernorm(pooled))


class SiglipText(FastTextEncoder):
    @property
    def exit(self) -> list[Any]:
        return [self.tower.final_layer_norm, self.tower.head]

    def grid(self, activations: Activations) -> Grid:
        # SigLIP was trained to attend to its padding and to pool the last position.
        return Grid(pooled=-1)
