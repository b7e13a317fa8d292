"""What the rest of sffda asks of an encoder."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sffda.hashing import fingerprint


@dataclass(frozen=True)
class Activations:
    """The hidden states after an encoder's first `depth` blocks. Texts keep their token ids beside them."""

    hidden: Tensor
    depth: int
    input_ids: Tensor | None = None


# Pixel values or token ids, a processor's several tensors, or what a frozen prefix made of either.
type Inputs = Tensor | dict[str, Tensor] | Activations


class Encoder(ABC):
    """A view of some `modules` of a library's own model, the `backbone`. It holds no weights, and never changes.

    Attributes:
        preprocess: Turns an image, or a list of texts, into inputs. It holds no weights either.
        length: About how many tokens an input has.
        dtype: The precision of matrix products. Weights and embeddings stay in fp32.
        split: How many blocks are frozen, or None if the whole encoder trains or nothing does.
        checkpointing: Whether the backward pass computes each block again, to save memory.
        static_shapes: Whether its work depends on its input's shape alone, and is all on the device, as a graph needs.
    """

    dtype = torch.float32
    split: int | None = None
    checkpointing = False
    static_shapes = False

    def __init__(self, backbone: nn.Module, modules: list[nn.Module], preprocess: Any, length: int = 197) -> None:
        self.backbone: Any = backbone
        self.modules = modules
        self.preprocess = preprocess
        self.length = length

    @abstractmethod
    def forward(self, inputs: Any) -> Tensor:
        """The library's own [B, `dim`] output, for inputs on the device."""

    @property
    @abstractmethod
    def dim(self) -> int: ...

    def configured(self, **settings: Any) -> Self:
        """The same weights, with another `dtype`, `split`, `checkpointing` or `static_shapes`."""
        view = copy.copy(self)
        vars(view).update(settings)
        return view

    def encode(self, inputs: Inputs) -> Tensor:
        """`forward`, in this view's precision and from any device. The result is in fp32."""
        assert not isinstance(inputs, Activations)
        moved = {name: each.to(self.device) for name, each in inputs.items()} if isinstance(inputs, dict) else None
        with self.autocast(), self._as_for_fine_tuning():
            return self.forward(moved or inputs.to(self.device)).float()  # type: ignore[union-attr]

    def fingerprint(self, modules: list[nn.Module] | None = None) -> str:
        """A hash of all that decides the output of its modules, or of some of them."""
        recipe = getattr(self.preprocess, "recipe", None)
        return fingerprint(modules or self.modules, recipe, self.signature, self.split, self.dtype, self.device.type)

    @property
    def signature(self) -> object:
        """What decides the output besides the weights."""
        return type(self).__name__, self.backbone.config.to_json_string()

    @property
    def model_type(self) -> str:
        return self.backbone.config.model_type

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    @property
    def blocks(self) -> Any:
        """The heaviest list of modules: a transformer's blocks or a convolutional network's stages."""
        parts = nn.ModuleList(self.modules).modules()
        lists = [part for part in list(parts)[1:] if isinstance(part, nn.ModuleList | nn.Sequential)]
        return nn.ModuleList(max(lists, key=count_parameters, default=None))

    @property
    def exit(self) -> list[Any]:
        """The modules after the last block that train with it."""
        return []

    @property
    def trained(self) -> list[nn.Module]:
        """The modules that training changes."""
        return self.modules if self.split is None else [*self.blocks[self.split :], *self.exit]

    @property
    def adaptable(self) -> list[nn.Module]:
        """The layers that LoRA adapts: the projections of queries and values if they are apart, or else all."""
        layers = dict(self.blocks.named_modules())
        plain = [layer for layer in layers.values() if type(layer) in (nn.Linear, nn.Conv2d)]
        apart = [layer for name, layer in layers.items() if name.endswith(("q_proj", "v_proj"))]
        return apart or [layer for layer in plain if getattr(layer, "groups", 1) == 1]

    @property
    def patch_tokens(self) -> range:
        """The positions of the tokens that patch dropout can leave out. Any before them must stay."""
        return range(0)

    def prefix(self, inputs: Inputs) -> Inputs:
        """The work on `inputs` that training cannot change. An encoder without a frozen prefix does none."""
        return inputs

    def prefix_size(self) -> int:
        """The most numbers that `prefix` keeps for one input, if it does any work."""
        return 0

    def operations(self, start: int | None = None) -> int:
        """About how many floating-point operations one input takes, from block `start` on."""
        return 2 * self.length * count_parameters(self.blocks[start:])

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)  # A graph must cast for itself.

    @contextmanager
    def _as_for_fine_tuning(self) -> Iterator[None]:
        for module in nn.ModuleList(self.modules).modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # A process sees only its share of a batch.
                module.eval()
        with ExitStack() as stack:
            for block in self.blocks if self.checkpointing and torch.is_grad_enabled() else ():
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
                stack.callback(delattr, block, "forward")
            yield


def count_parameters(module: nn.Module) -> int:
    return sum(map(torch.numel, module.parameters()))
