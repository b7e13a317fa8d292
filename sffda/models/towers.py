"""The image and text encoders of each backbone family, behind one interface: a frozen stem, then a tail."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import Grid, PrefixTree, attend_once, run_block, run_last_block
from .kernels import Stock


@dataclass(frozen=True)
class Stem:
    """The [B, L, w] activations after a tower's first `depth` blocks. Texts keep their token ids beside them."""

    hidden: Tensor
    depth: int
    input_ids: Tensor | None = None


class Tower(ABC):
    """A view of one encoder of a stock backbone. It holds no weights of its own.

    Attributes:
        split: How many blocks are in the frozen stem, or None if there is no stem.
        dtype: The precision of matrix products. Weights and embeddings stay in the model's own.
        run_block: The function that runs a block, which a trainer may compile.
    """

    def __init__(self, backbone: Stock, transformer: Stock) -> None:
        self.backbone = backbone
        self.transformer = transformer
        self.split: int | None = None
        self.dtype = torch.float32
        self.run_block = run_block

    @property
    def blocks(self) -> nn.ModuleList:
        return self.transformer.encoder.layers

    @property
    def device(self) -> torch.device:
        return self.backbone.logit_scale.device

    @property
    def length(self) -> int:
        """The number of tokens in the longest input."""
        return self.transformer.embeddings.position_embedding.num_embeddings

    @property
    def entry(self) -> list[Stock]:
        """The modules before the first block."""
        return [self.transformer.embeddings]

    @property
    @abstractmethod
    def exit(self) -> list[Stock]:
        """The modules after the last block."""

    @abstractmethod
    def grid(self, stem: Stem) -> Grid:
        """Which tokens see which, and which one is pooled."""

    def stem(self, inputs: Tensor) -> Tensor | Stem:
        """All of the work on `inputs` that training cannot change."""
        if self.split is None:
            return inputs
        with torch.no_grad(), self._autocast():
            start = self._embed(inputs)
            grid = self.grid(start)
            hidden = grid.unpack(self._run(self.blocks[: self.split], grid.pack(start.hidden), grid))
        return Stem(hidden.to(self.dtype), self.split, start.input_ids)

    def encode(self, inputs: Tensor | Stem) -> Tensor:
        """Unit-length [B, d] embeddings of pixels or token ids, or of their `stem`."""
        with self._autocast():
            stem = inputs if isinstance(inputs, Stem) else self._embed(inputs)
            grid = self.grid(stem)
            hidden = stem.hidden.to(self.device, non_blocking=True).to(self.backbone.logit_scale.dtype)
            pooled = self._pool(self.blocks[stem.depth :], grid.pack(hidden), grid)
        return F.normalize(pooled.float(), dim=-1)

    def _autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def _embed(self, inputs: Tensor) -> Stem:
        return Stem(nn.Sequential(*self.entry)(inputs.to(self.device, non_blocking=True)), depth=0)

    def _run(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        for block in blocks:
            hidden = self.run_block(block, hidden, grid)
        return hidden

    def _pool(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        pooled = run_last_block(blocks[-1], self._run(blocks[:-1], hidden, grid), grid)
        return nn.Sequential(*self.exit)(pooled)


class TextTower(Tower):
    """A tower over token ids. They may stay on the host, where repeats are found without stalling the device."""

    def __init__(self, backbone: Stock) -> None:
        super().__init__(backbone, backbone.text_model)

    def encode(self, inputs: Tensor | Stem) -> Tensor:
        stem = inputs if isinstance(inputs, Stem) else self._embed(inputs)
        assert stem.input_ids is not None
        distinct, rows = stem.input_ids.unique(dim=0, return_inverse=True)
        firsts = rows.new_zeros(len(distinct)).scatter_reduce(
            0, rows, torch.arange(len(rows)), "amin", include_self=False
        )
        hidden = stem.hidden.index_select(0, firsts.to(stem.hidden.device, non_blocking=True))
        return (
            super().encode(Stem(hidden, stem.depth, distinct)).index_select(0, rows.to(self.device, non_blocking=True))
        )

    def _embed(self, inputs: Tensor) -> Stem:
        return Stem(super()._embed(inputs).hidden, depth=0, input_ids=inputs.cpu())


class ClipVision(Tower):
    def __init__(self, backbone: Stock) -> None:
        super().__init__(backbone, backbone.vision_model)

    @property
    def entry(self) -> list[Stock]:
        return [self.transformer.embeddings, self.transformer.pre_layrnorm]

    @property
    def exit(self) -> list[Stock]:
        return [self.transformer.post_layernorm, self.backbone.visual_projection]

    def grid(self, stem: Stem) -> Grid:
        return Grid(pooled=0)


class ClipText(TextTower):
    @property
    def exit(self) -> list[Stock]:
        return [self.transformer.final_layer_norm, self.backbone.text_projection]

    def grid(self, stem: Stem) -> Grid:
        assert stem.input_ids is not None
        end_token = self.transformer.config.eos_token_id
        # OpenAI's configs say 2, which is wrong. Their end token is the vocabulary's last.
        is_end = stem.input_ids if end_token == 2 else (stem.input_ids == end_token).int()
        return PrefixTree(stem.input_ids, is_end.argmax(dim=1), self.device)


class SiglipVision(Tower):
    def __init__(self, backbone: Stock) -> None:
        super().__init__(backbone, backbone.vision_model)

    @property
    def exit(self) -> list[Stock]:
        return [self.transformer.post_layernorm, self.transformer.head]

    def grid(self, stem: Stem) -> Grid:
        return Grid()

    def _pool(self, blocks: nn.ModuleList, hidden: Tensor, grid: Grid) -> Tensor:
        """Attention pooling, from one learned query to all patches."""
        patches = self.transformer.post_layernorm(self._run(blocks, hidden, grid))
        head = self.transformer.head
        attention = head.attention
        to_query, to_key, to_value = zip(
            attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
        )
        query = F.linear(head.probe, *to_query).view(1, attention.num_heads, -1)
        pooled = attention.out_proj(attend_once(query, patches, to_key, to_value))
        return pooled + head.mlp(head.layernorm(pooled))


class SiglipText(TextTower):
    @property
    def exit(self) -> list[Stock]:
        return [self.transformer.final_layer_norm, self.transformer.head]

    def grid(self, stem: Stem) -> Grid:
        # SigLIP was trained to attend to its padding and to pool the last position.
        return Grid(pooled=-1)


FAMILIES: dict[str, tuple[type[ClipVision | SiglipVision], type[TextTower]]] = {
    "clip": (ClipVision, ClipText),
    "siglip": (SiglipVision, SiglipText),
}
