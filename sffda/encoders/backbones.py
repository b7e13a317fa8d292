"""Loading a dual encoder, from transformers or from open_clip."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from sffda.data.preprocessing import load_image_processor
from sffda.encoders.open_clip import load_open_clip
from sffda.encoders.stock import SAFE_LOADING

ALIASES = {"RN50": "timm/resnet50_clip.openai", "RN101": "timm/resnet101_clip.openai"}
DUAL_ENCODERS = ("clip", "siglip", "siglip2", "metaclip_2")  # of transformers, by model type


def full_name(name: str | Path) -> str | Path:
    return ALIASES.get(str(name).upper(), name)


def model_type(source: str | Path, hub_options: dict[str, Any]) -> str | None:
    return PreTrainedConfig.get_config_dict(source, **hub_options)[0].get("model_type")


def load_dual_encoder(source: str | Path, hub_options: dict[str, Any]) -> tuple[PreTrainedModel, Any, Any]:
    """The model, its image processor and its tokenizer."""
    kind = model_type(source, hub_options)
    if kind in (None, "timm_wrapper"):
        return load_open_clip(source, hub_options)
    if kind not in DUAL_ENCODERS:
        raise ValueError(f"{source} is a {kind!r} model. Choose a CLIP or SigLIP checkpoint.")
    # An update of 3e-6 would vanish in half-precision weights.
    model = AutoModel.from_pretrained(source, dtype=torch.float32, **SAFE_LOADING, **hub_options)
    tokenizer = AutoTokenizer.from_pretrained(source, config=model.config, trust_remote_code=False, **hub_options)
    return model, load_image_processor(source, **hub_options), tokenizer
