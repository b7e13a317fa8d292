"""The image and text encoders of each backbone family, behind one interface: a frozen stem, then a tail."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .blocks import Grid, PrefixTree, attend_once, run_block, run_last_block
from .kernels import Stock


@dataclass(frozen=True)
class Stem:
    """The activations after a tower's first `depth` blocks. Texts keep their token ids beside them."""

    hidden: Tensor
    depth: int
    input_ids: Tensor | None = None


class Tower(ABC):
    """A view of one encoder of a stock backbone. It holds no weights of its own.

    Attributes:
        split: How many blocks are in the frozen stem, or None if there is no stem.
        dtype: The precision of matrix products. Weights and embeddings stay in the model's own.
        checkpointing: Whether the backward pass computes each block again, to save memory.
        run_block: The function that runs a block, which a trainer may compile.
    """

    def __init__(self, backbone: Stock, encoder: Stock) -> None:
        self.backbone = backbone
        self.encoder = encoder
        self.split: int | None = None
        self.dtype = torch.float32
        self.checkpointing = False
        self.run_block: Callable[[Stock, Tensor, Grid], Tensor] = run_block

    @property
    def blocks(self) -> Stock:
        return self.encoder.encoder.layers

    @property
    def entry(self) -> list[Stock]:
        """The modules before the first block."""
        return [self.encoder.embeddings]

    @property
    @abstractmethod
    def exit(self) -> list[Stock]:
        """The modules after the last block."""

    @property
    def modules(self) -> list[Stock]:
        return [*self.entry, *self.blocks, *self.exit]

    @property
    def trained(self) -> list[Stock]:
        """The modules that training changes."""
        return self.modules if self.split is None else [*self.blocks[self.split :], *self.exit]

    @property
    def adaptable(self) -> list[Stock]:
        """The layers that LoRA adapts."""
        return [layer for block in self.blocks for layer in (block.self_attn.q_proj, block.self_attn.v_proj)]

    @property
    def has_stem(self) -> bool:
        return self.split is not None

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    @property
    def length(self) -> int:
        """The number of tokens in the longest input."""
        return self.encoder.embeddings.position_embedding.num_embeddings

    @property
    def signature(self) -> object:
        """What decides the output besides the weights."""
        config = self.encoder.config
        return config.model_type, config.hidden_act, config.num_attention_heads, config.layer_norm_eps

    def operations(self, start: int | None = None) -> int:
        """About how many floating-point operations one input takes, from block `start` on."""
        return 2 * self.length * sum(weight.numel() for weight in self.blocks[start:].parameters())

    def stem_size(self) -> int:
        """The most numbers that one input's stem holds."""
        return self.length * self.encoder.config.hidden_size if self.has_stem else 0

    def grid(self, stem: Stem) -> Grid:
        """Which tokens see which, and which one is pooled."""
        return Grid()

    def embed(self, inputs: Tensor) -> Stem:
        """What enters the first block."""
        return Stem(nn.Sequential(*self.entry)(inputs.to(self.device, non_blocking=True)), depth=0)

    def stem(self, inputs: Tensor) -> Tensor | Stem:
        """All of the work on `inputs` that training cannot change."""
        if self.split is None:
            return inputs
        with torch.no_grad():
            stem = self.advance(inputs, self.split)
        return replace(stem, hidden=stem.hidden.to(self.dtype))

    def advance(self, inputs: Tensor | Stem, depth: int) -> Stem:
        """Every token after the first `depth` blocks."""
        with self.autocast():
            stem, grid, hidden = self._enter(inputs)
            return Stem(grid.unpack(self._run(self.blocks[stem.depth : depth], hidden, grid)), depth, stem.input_ids)

    def encode(self, inputs: Tensor | Stem) -> Tensor:
        """Unit-length [B, d] embeddings of pixels or token ids, or of their `stem`."""
        with self.autocast():
            stem, grid, hidden = self._enter(inputs)
            pooled = self._pool(self.blocks[stem.depth :], hidden, grid)
        return F.normalize(pooled.float(), dim=-1)

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def _enter(self, inputs: Tensor | Stem) -> tuple[Stem, Grid, Tensor]:
        stem = inputs if isinstance(inputs, Stem) else self.embed(inputs)
        grid = self.grid(stem)
        return stem, grid, grid.pack(stem.hidden.to(self.device, non_blocking=True).to(self.backbone.dtype))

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


class VisionTower(Tower):
    @property
    def image_size(self) -> int:
        return self.encoder.config.image_size

    @property
    def local_depth(self) -> int:
        """After how many blocks a map is drawn. In CLIP, the last block's patch outputs get no gradient."""
        return len(self.blocks) - 1

    @abstractmethod
    def project_patches(self, hidden: Tensor) -> Tensor:
        """From the last block's output to [B, L, d] tokens in the space of the embeddings."""


class TextTower(Tower):
    """A tower over token ids. They may stay on the host, where repeats are found without stalling the device."""

    first_word = 0  # its position, after any start token

    def __init__(self, backbone: Stock) -> None:
        super().__init__(backbone, backbone.text_model)

    @property
    def trained(self) -> list[Stock]:
        """As in the code of DSSG's authors, the token embeddings, the final norm and the projection stay fixed."""
        return list(self.blocks[self.split :])

    def encode(self, inputs: Tensor | Stem) -> Tensor:
        stem = inputs if isinstance(inputs, Stem) else self.embed(inputs)
        assert stem.input_ids is not None
        distinct, rows = stem.input_ids.unique(dim=0, return_inverse=True)
        firsts = rows.new_zeros(len(distinct)).scatter_reduce(
            0, rows, torch.arange(len(rows)), "amin", include_self=False
        )
        hidden = stem.hidden.index_select(0, firsts.to(stem.hidden.device, non_blocking=True))
        return (
            super().encode(Stem(hidden, stem.depth, distinct)).index_select(0, rows.to(self.device, non_blocking=True))
        )

    def embed(self, inputs: Tensor) -> Stem:
        return Stem(super().embed(inputs).hidden, depth=0, input_ids=inputs.cpu())


class ClipVision(VisionTower):
    def __init__(self, backbone: Stock) -> None:
        super().__init__(backbone, backbone.vision_model)

    @property
    def entry(self) -> list[Stock]:
        return [self.encoder.embeddings, self.encoder.pre_layrnorm]

    @property
    def exit(self) -> list[Stock]:
        return [self.encoder.post_layernorm, self.backbone.visual_projection]

    def project_patches(self, hidden: Tensor) -> Tensor:
        return nn.Sequential(*self.exit)(hidden)


class ClipText(TextTower):
    first_word = 1

    @property
    def exit(self) -> list[Stock]:
        return [self.encoder.final_layer_norm, self.backbone.text_projection]

    def grid(self, stem: Stem) -> Grid:
        assert stem.input_ids is not None
        end_token = self.encoder.config.eos_token_id
        # OpenAI's configs say 2, which is wrong. Their end token is the vocabulary's last.
        is_end = stem.input_ids if end_token == 2 else (stem.input_ids == end_token).int()
        return PrefixTree(stem.input_ids, is_end.argmax(dim=1), self.device)


class SiglipVision(VisionTower):
    def __init__(self, backbone: Stock) -> None:
        super().__init__(backbone, backbone.vision_model)

    @property
    def exit(self) -> list[Stock]:
        return [self.encoder.post_layernorm, self.encoder.head]

    @property
    def local_depth(self) -> int:
        """Deeper, SigLIP keeps what it knows of the whole image in patches of the background."""
        return len(self.blocks) // 4

    def _pool(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        """Attention pooling, from one learned query to all patches."""
        patches = self.encoder.post_layernorm(self._run(blocks, hidden, grid))
        head = self.encoder.head
        attention = head.attention
        to_query, to_key, to_value = zip(
            attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
        )
        query = F.linear(head.probe, *to_query).view(1, attention.num_heads, -1)
        pooled = attention.out_proj(attend_once(query, patches, to_key, to_value))
        return pooled + head.mlp(head.layernorm(pooled))

    def project_patches(self, hidden: Tensor) -> Tensor:
        """What the pooling head would give if it attended to one patch alone."""
        head, tokens = self.encoder.head, self.encoder.post_layernorm(hidden)
        attention = head.attention
        values = F.linear(tokens, attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2])
        pooled = attention.out_proj(values)
        return pooled + head.mlp(head.layernorm(pooled))


class SiglipText(TextTower):
    @property
    def exit(self) -> list[Stock]:
        return [self.encoder.final_layer_norm, self.encoder.head]

    def grid(self, stem: Stem) -> Grid:
        # SigLIP was trained to attend to its padding and to pool the last position.
        return Grid(pooled=-1)
