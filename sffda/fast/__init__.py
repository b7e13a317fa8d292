"""Optional speed-ups of known encoders: our own blocks, oneDNN's products, and a frozen prefix that can be cached.

Each gives the stock forward pass's result within rounding. Any other encoder, and any whose check fails, uses that.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, CLIPTextModel

from sffda.data.preprocessing import Preprocessor
from sffda.encoders.base import Encoder
from sffda.encoders.stock import ImageEncoder, TextEncoder
from sffda.fast.resnet import ResNetVision
from sffda.fast.towers import ClipText, ClipVision, SiglipText, SiglipVision

log = logging.getLogger(__name__)

FAMILIES: dict[str, tuple[Any, Any]] = {"clip": (ClipVision, ClipText), "siglip": (SiglipVision, SiglipText)}


def image_encoder(backbone: Any, preprocess: Preprocessor) -> Encoder:
    """The fastest view of a dual encoder's image tower."""
    family = backbone.config.model_type
    if family in FAMILIES and matches_stock(family):
        return FAMILIES[family][0](backbone, preprocess)
    is_resnet = type(getattr(backbone, "visual", None)).__name__ == "ModifiedResNet"
    return (ResNetVision if is_resnet else ImageEncoder)(backbone, preprocess)


def text_encoder(backbone: Any, tokenize: Callable[[list[str]], Tensor]) -> Encoder:
    """The fastest view of a dual encoder's text tower."""
    family = "clip" if isinstance(backbone.text_model, CLIPTextModel) else backbone.config.model_type
    return (FAMILIES[family][1] if family in FAMILIES and matches_stock(family) else TextEncoder)(backbone, tokenize)


@cache
def matches_stock(family: str) -> bool:
    """Whether our blocks give what the installed transformers gives, on a tiny model of the family."""
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    text = {"vocab_size": 8, "max_position_embeddings": 4, "bos_token_id": 0, "eos_token_id": 7, "pad_token_id": 7}
    vision = {"image_size": 4, "patch_size": 2}
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            config = AutoConfig.for_model(family, text_config=tower | text, vision_config=tower | vision)
            backbone = AutoModel.from_config(config).float().eval()
            inputs = torch.randn(2, 3, 4, 4), torch.tensor([[0, 1, 7, 7], [0, 1, 3, 7]])
            for fast, stock, each in zip(FAMILIES[family], (ImageEncoder, TextEncoder), inputs, strict=True):
                ours, theirs = (kind(backbone, None).encode(each) for kind in (fast, stock))
                if not torch.allclose(ours, theirs, atol=1e-3):
                    raise RuntimeError("the embeddings differ")
    except (AttributeError, RuntimeError, TypeError) as error:
        log.warning("Using transformers' own forward pass, which is slower: ours does not match it (%s).", error)
        return False
    return True
