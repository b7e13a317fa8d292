"""An encoder with its caches: embeddings and frozen prefixes, each computed once where the weights allow it."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sffda.encoders.base import Activations, Encoder, Inputs
from sffda.features.cache import FeatureCache
from sffda.features.shards import CacheNamespace

HELD_ON_DEVICE = 2048  # Reading embeddings back stalls a GPU, so it waits for this many.


@dataclass(frozen=True)
class KeyedInputs:
    """A batch of images or texts, by the hashes of their content.

    Attributes:
        load: Gives the encoder's raw inputs for some places in the batch.
        input_ids: The token ids, if they are texts.
        uncached: The places whose results must not be kept, so that each run names their faults.
    """

    keys: Sequence[str]
    load: Callable[[list[int]], Inputs]
    input_ids: Tensor | None = None
    uncached: Container[int] = ()


class PrefixCache(Container[str]):
    """What an encoder's frozen blocks make of its inputs. Training the others does not change it."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder: Any = encoder

    @cached_property
    def namespace(self) -> CacheNamespace:
        return FeatureCache().namespace("activations", self.encoder.prefix_fingerprint())

    def __contains__(self, key: object) -> bool:
        return bool(self.encoder.prefix_size()) and key in self.namespace

    def tail_inputs(self, inputs: KeyedInputs, places: list[int]) -> Inputs:
        """Those `places` of the batch, as the encoder's tail takes them."""
        if not self.encoder.prefix_size():
            return inputs.load(places)
        found = self.namespace.get(inputs.keys[place] for place in places)
        if missing := [place for place in places if inputs.keys[place] not in found]:
            computed = self.encoder.prefix(inputs.load(missing)).hidden.cpu()
            keys = [inputs.keys[place] for place in missing]
            _keep(self.namespace, keys, computed, [place not in inputs.uncached for place in missing])
            found |= zip(keys, computed, strict=True)
        hidden = pad_sequence([found[inputs.keys[place]] for place in places], batch_first=True)
        return Activations(hidden, self.encoder.split, None if inputs.input_ids is None else inputs.input_ids[places])


class Embedder:
    """Collects the embeddings of batch after batch, under the weights that the encoder has when this is made."""

    def __init__(self, encoder: Encoder, prefixes: PrefixCache | None = None) -> None:
        self.encoder = encoder
        self.prefixes = prefixes or PrefixCache(encoder)
        self.cache = FeatureCache().namespace("embeddings", encoder.fingerprint())
        self._start()

    @property
    def known(self) -> Container[str]:
        """The keys whose raw inputs it will not ask for, unless the cache is damaged. It holds no model."""
        return _Union([self.cache, *([self.prefixes.namespace] if self.encoder.prefix_size() else [])])

    @torch.no_grad()
    def add(self, inputs: KeyedInputs) -> None:
        self.keys += inputs.keys
        new = {key: place for place, key in enumerate(inputs.keys) if key not in self.rows}
        if cached := self.cache.get(new):
            self._flush()
            self._number(list(cached))
            self.blocks.append(torch.stack(list(cached.values())))
        if missing := [place for key, place in new.items() if key not in cached]:
            self.held.append(self.encoder.encode(self.prefixes.tail_inputs(inputs, missing)))
            self.held_keys += self._number([inputs.keys[place] for place in missing])
            self.is_kept += [place not in inputs.uncached for place in missing]
        if self.encoder.device.type == "cpu" or len(self.held_keys) >= HELD_ON_DEVICE:
            self._flush()

    def take(self) -> Tensor:
        """The embeddings of all that was added since the last call, on the host."""
        self._flush()
        embeddings = torch.cat(self.blocks or [torch.empty(0)])
        if list(self.rows) != self.keys:
            embeddings = embeddings[[self.rows[key] for key in self.keys]]
        self._start()
        return embeddings

    def _start(self) -> None:
        self.keys: list[str] = []
        self.rows: dict[str, int] = {}  # each distinct key's, in `blocks` and then in `held`
        self.blocks: list[Tensor] = []
        self.held: list[Tensor] = []
        self.held_keys: list[str] = []
        self.is_kept: list[bool] = []

    def _number(self, keys: list[str]) -> list[str]:
        self.rows.update(zip(keys, range(len(self.rows), len(self.rows) + len(keys)), strict=True))
        return keys

    def _flush(self) -> None:
        if self.held:
            self.blocks.append(torch.cat(self.held).cpu())
            _keep(self.cache, self.held_keys, self.blocks[-1], self.is_kept)
        for pending in (self.held, self.held_keys, self.is_kept):
            pending.clear()


@dataclass(frozen=True)
class _Union(Container[str]):
    parts: list[CacheNamespace]

    def __contains__(self, key: object) -> bool:
        return any(key in part for part in self.parts)


def _keep(cache: CacheNamespace, keys: list[str], values: Tensor, is_kept: list[bool]) -> None:
    if all(is_kept):
        cache.put(keys, values)
    else:
        cache.put([key for key, kept in zip(keys, is_kept, strict=True) if kept], values[torch.tensor(is_kept)])
