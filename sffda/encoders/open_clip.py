"""Loading a repository of open_clip. A tower that is plain CLIP becomes transformers', and so gets the fast path."""

import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoTokenizer,
    CLIPConfig,
    CLIPImageProcessorPil,
    CLIPModel,
    CLIPTextConfig,
    CLIPTokenizer,
    PreTrainedModel,
)
from transformers.utils import cached_file

from sffda.files import read_json
from sffda.models.modeling_open_clip import OpenClipConfig, OpenClipModel

CONFIG = "open_clip_config.json"
_PLAIN_TEXT = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
_PLAIN_VISION = {"image_size", "patch_size", "width", "head_width", "layers", "mlp_ratio"}
_BLOCK_NAMES = {
    r"\.ln_(\d)\.": r".layer_norm\1.",
    r"\.attn\.": ".self_attn.",
    r"mlp\.c_fc": "mlp.fc1",
    r"mlp\.c_proj": "mlp.fc2",
    r"transformer\.resblocks": "encoder.layers",
    "positional_embedding": "embeddings.position_embedding.weight",
}
_TEXT_NAMES = {"token_embedding": "embeddings.token_embedding", "ln_final": "final_layer_norm"}
_VISION_NAMES = {
    "class_embedding": "embeddings.class_embedding",
    "conv1": "embeddings.patch_embedding",
    "ln_pre": "pre_layrnorm",
    "ln_post": "post_layernorm",
}

type Weights = dict[str, Tensor]


def find_file(source: str | Path, name: str, hub_options: dict[str, Any]) -> Path | None:
    path = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub_options)
    return Path(path) if path else None


def load_open_clip(source: str | Path, hub_options: dict[str, Any]) -> tuple[PreTrainedModel, Any, Any]:
    """The model of a repository or folder, its image processor and its tokenizer."""
    saved = read_json(Path(cached_file(source, CONFIG, **hub_options)))
    shape = saved["model_cfg"]
    if not {"vision_cfg", "text_cfg"} <= shape.keys() or "multimodal_cfg" in shape:
        raise ValueError(f"{source} is no dual encoder. Choose a CLIP or SigLIP checkpoint.")
    tokenizer = _tokenizer(source, shape["text_cfg"], hub_options)
    vision, text, logit_scale = _read_weights(source, hub_options)
    plain_text = shape["text_cfg"].keys() <= _PLAIN_TEXT
    if plain_text and shape["vision_cfg"].keys() <= _PLAIN_VISION and isinstance(shape["vision_cfg"]["layers"], int):
        model = CLIPModel(_clip_config(shape))
        weights = _as_transformers(vision, "vision_model", _VISION_NAMES) | {
            "visual_projection.weight": vision["proj"].T
        }
        del weights["vision_model.proj"]
    else:
        model = OpenClipModel(_open_clip_config(shape, plain_text, tokenizer))
        weights = {f"visual.{name}": weight for name, weight in vision.items()}
    if plain_text:
        weights["text_projection.weight"] = text.pop("text_projection").T
    weights |= _as_transformers(text, "text_model", _TEXT_NAMES) if plain_text else _prefixed(text, "text_model")
    _load(model, weights | {"logit_scale": logit_scale.reshape(())}, source)
    size = shape["vision_cfg"].get("image_size", 224)
    return model.eval(), _image_processor(size, saved.get("preprocess_cfg", {})), tokenizer


def _read_weights(source: str | Path, hub_options: dict[str, Any]) -> tuple[Weights, Weights, Tensor]:
    """Those of the image tower, those of the text tower, and the logit scale."""
    if path := find_file(source, "open_clip_model.safetensors", hub_options):
        weights = load_file(path)
    else:
        weights = torch.load(
            cached_file(source, "open_clip_pytorch_model.bin", **hub_options), "cpu", weights_only=True
        )
    vision = {name.removeprefix("visual."): weights.pop(name) for name in list(weights) if name.startswith("visual.")}
    text = {name.removeprefix("text."): weight for name, weight in weights.items() if not name.startswith("logit_")}
    return vision, text, weights["logit_scale"]


def _load(model: PreTrainedModel, weights: Weights, source: str | Path) -> None:
    """Only the tables that a tower computes for itself may be missing."""
    missing, _ = model.load_state_dict(weights, strict=False)
    if lacking := sorted(set(missing).intersection(dict(model.named_parameters()))):
        raise ValueError(f"{source} lacks the weight {lacking[0]}. Its files may be of another open_clip version.")


def _prefixed(weights: Weights, prefix: str) -> Weights:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def _as_transformers(weights: Weights, prefix: str, names: dict[str, str]) -> Weights:
    renamed: Weights = {}
    for name, weight in _prefixed(weights, prefix).items():
        for pattern, replacement in (_BLOCK_NAMES | names).items():
            name = re.sub(pattern, replacement, name)
        parts = zip("qkv", weight.chunk(3), strict=True) if "in_proj_" in name else [("", weight)]
        renamed |= {name.replace("in_proj_", f"{letter}_proj."): part for letter, part in parts}
    return renamed


def _transformer(shape: dict[str, Any], tower: dict[str, Any], width: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": int(width * tower.get("mlp_ratio", 4)),
        "num_hidden_layers": tower.get("layers", 12),
        "hidden_act": "quick_gelu" if shape.get("quick_gelu") else "gelu",
    }


def _text_config(shape: dict[str, Any]) -> dict[str, Any]:
    text = shape["text_cfg"]
    words = text.get("vocab_size", 49408)
    return _transformer(shape, text, text.get("width", 512)) | {
        "num_attention_heads": text.get("heads", 8),
        "max_position_embeddings": text.get("context_length", 77),
        "vocab_size": words,
        "bos_token_id": words - 2,
        "eos_token_id": words - 1,
    }


def _clip_config(shape: dict[str, Any]) -> CLIPConfig:
    tower = shape["vision_cfg"]
    vision = _transformer(shape, tower, tower["width"]) | {name: tower[name] for name in ("image_size", "patch_size")}
    vision["num_attention_heads"] = tower["width"] // tower.get("head_width", 64)
    return CLIPConfig(text_config=_text_config(shape), vision_config=vision, projection_dim=shape["embed_dim"])


def _open_clip_config(shape: dict[str, Any], plain_text: bool, tokenizer: Any) -> OpenClipConfig:
    """The weights are in the repository, so no tower may fetch its own."""
    towers = {"embed_dim": shape["embed_dim"], "quick_gelu": shape.get("quick_gelu", False)}
    towers["vision_cfg"] = shape["vision_cfg"] | {"timm_model_pretrained": False, "output_tokens": False}
    text = shape["text_cfg"]
    if not plain_text:
        towers["text_cfg"] = text | {"hf_model_pretrained": False, "output_tokens": False}
    if text.get("hf_model_name"):
        AutoConfig.from_pretrained(text["hf_model_name"], trust_remote_code=False)  # open_clip would offer to run it.
    # open_clip's own tokenizer pads with zeros, which a tower without a causal mask sees.
    padding = tokenizer.pad_token_id if plain_text or text.get("hf_tokenizer_name") else 0
    size = shape["vision_cfg"].get("image_size", 224)
    return OpenClipConfig(towers, CLIPTextConfig(**_text_config(shape)), image_size=size, padding_id=padding)


def _tokenizer(source: str | Path, text: dict[str, Any], hub_options: dict[str, Any]) -> Any:
    """The repository's copy, else the one that it names, else open_clip's own."""
    if find_file(source, "tokenizer.json", hub_options):
        return AutoTokenizer.from_pretrained(source, config=CLIPConfig(), trust_remote_code=False, **hub_options)
    if text.get("hf_tokenizer_name"):
        return AutoTokenizer.from_pretrained(text["hf_tokenizer_name"], trust_remote_code=False)
    from open_clip import SimpleTokenizer

    own = SimpleTokenizer()
    ends = {"bos_token": "<start_of_text>"} | dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<end_of_text>")
    return CLIPTokenizer(vocab=own.encoder, merges=list(own.bpe_ranks), **ends)


def _image_processor(size: int, pixels: dict[str, Any]) -> CLIPImageProcessorPil:
    mode = pixels.get("resize_mode", "shortest")
    if mode not in ("shortest", "squash") or not isinstance(size, int):
        raise ValueError("It pads its images, or takes them other than square. Choose another backbone.")
    return CLIPImageProcessorPil(
        size={"height": size, "width": size} if mode == "squash" else {"shortest_edge": size},
        crop_size=size,
        resample=Image.Resampling[pixels.get("interpolation", "bicubic").upper()],
        **{f"image_{name}": pixels[name] for name in ("mean", "std") if pixels.get(name)},
    )
