"""Opening the model that a user names, with one line for each way in which that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Literal

import torch
from huggingface_hub.errors import HTTPError
from PIL import Image
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForImageClassification, PreTrainedConfig
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from sffda.classifiers import SffdaForImageClassification, StockClassifier
from sffda.encoders.backbones import full_name
from sffda.encoders.open_clip import CONFIG, find_file
from sffda.encoders.stock import VisionOnlyEncoder
from sffda.errors import UserError, first_line
from sffda.hardware import Hardware


@contextmanager
def explained(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError, UnpicklingError, HTTPError) as error:
        fix = "" if isinstance(error, ValueError | ImportError) else " Check the name, the network and your Hub token."
        raise UserError(f"Cannot load the model {str(name)!r}: {first_line(error)}.{fix}") from error


def kind_of(name: str | Path) -> Literal["adapted", "classifier", "backbone"]:
    """Whether the checkpoint is one of ours, another image classifier, or neither."""
    with explained(name):
        config = PreTrainedConfig.get_config_dict(full_name(name))[0]
        is_timm = config.get("model_type") == "timm_wrapper" and not find_file(full_name(name), CONFIG, {})
    if str(config.get("model_type")).startswith("sffda"):
        return "adapted"
    return "classifier" if is_timm or "ImageClassification" in str(config.get("architectures")) else "backbone"


def load_adapted(name: str | Path, needs_tokenizer: bool = True) -> SffdaForImageClassification:
    with explained(name):
        options = {"trust_remote_code": False, "needs_tokenizer": needs_tokenizer}
        return AutoModelForImageClassification.from_pretrained(name, **options)


def load_classifier(name: str | Path, **options: Any) -> StockClassifier:
    with explained(name):
        return StockClassifier.from_pretrained(name, **options)


def load_backbone(
    name: str | Path,
    class_names: list[str],
    prompts: list[list[str]],
    device: torch.device,
    stretch: bool = False,
    imagenet_statistics: bool = False,
) -> SffdaForImageClassification:
    with explained(name):
        model = SffdaForImageClassification.from_backbone(name, class_names, class_prompts=prompts, device=device)
    changes: dict[str, Any] = {}
    if stretch:
        square = dict.fromkeys(("height", "width"), model.config.image_size)
        changes |= {"size": square, "do_center_crop": False, "resample": Image.Resampling.BILINEAR}
    if imagenet_statistics:
        changes |= {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
    if changes:
        model.image_processor = model.image_processor.from_dict(model.image_processor.to_dict() | changes)
        model.forget_encoders()
    return model


def source_classes(name: str | Path) -> list[str]:
    """A classifier's class names, from its config alone."""
    if kind_of(name) != "classifier":
        raise UserError(f"{name} is not a stock image classifier. Give one, such as the output of sffda source-model.")
    with explained(name):
        labels = AutoConfig.from_pretrained(name, trust_remote_code=False).id2label
    return [label for _, label in sorted(labels.items())]


def load_vision_only(name: str | Path, hardware: Hardware) -> VisionOnlyEncoder:
    with explained(name):
        encoder = VisionOnlyEncoder.from_pretrained(name)
    encoder.backbone.to(hardware.device)
    return encoder.configured(dtype=hardware.dtype)
