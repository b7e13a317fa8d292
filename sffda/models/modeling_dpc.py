"""DPC's classifier: a source model and a vision-language model, answering together."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageClassification, PreTrainedModel

from .configuration_sffda import DpcConfig, SffdaConfig
from .modeling_sffda import SffdaForImageClassification
from .stock import ClassifierTower, StockClassifier
from .towers import Tower


class DpcForImageClassification(SffdaForImageClassification):
    """Its logits are the log of the mean of the two branches' probabilities. Both read one `pixel_values`."""

    config_class: type[SffdaConfig] = DpcConfig

    def __init__(
        self, config: DpcConfig, vlm: PreTrainedModel | None = None, source: PreTrainedModel | None = None
    ) -> None:
        super().__init__(config, vlm)
        self.source = AutoModelForImageClassification.from_config(config.source_config) if source is None else source
        self.source_tower = ClassifierTower(self.source, self._for_source, config.source_classes)
        self.post_init()

    @classmethod
    def join(cls, model: SffdaForImageClassification, source: StockClassifier, classes: Sequence[int]) -> Self:
        """From a zero-shot model and a source classifier, in whose logits the model's classes are at `classes`."""
        config = model.config
        joined = DpcConfig(
            source_config=source.classifier.config,
            source_classes=list(classes),
            source_pixels=(_colour_map(source) @ _colour_map(model).inverse())[:3].tolist(),
            source_size=source.image_size,
            **{name: getattr(config, name) for name in ("vlm_config", "class_prompts", "base_model", "id2label")},
            label2id=config.label2id,
        )
        dpc = cls(joined, model.vlm, source.classifier).to(model.device).eval()
        dpc.image_processor, dpc.tokenizer = model.image_processor, model.tokenizer
        dpc.use_anchors(model.prototypes)
        return dpc

    @property
    def towers(self) -> list[Tower]:
        return [self.vision, self.text, self.source_tower]

    @property
    def image_towers(self) -> list[Tower]:
        return [self.vision, self.source_tower]

    @property
    def trained_towers(self) -> list[Tower]:
        return [self.source_tower] if self.config.source_share else []

    def mix(self, source: Tensor, vision_language: Tensor) -> Tensor:
        """From the branches' [B, K] logits to the log of their mean probability."""
        share = self.config.source_share
        logs = source.log_softmax(dim=1), vision_language.log_softmax(dim=1)
        return logs[not share] if share in (0, 1) else torch.logaddexp(*logs) - torch.tensor(2.0).log()

    def baseline_logits(self, features: Tensor) -> dict[str, Tensor]:
        logits = self._known_logits(features)
        return {"zero-shot": logits["vision-language"], "source-model": logits["source-branch"]}

    def _known_logits(self, features: Tensor) -> dict[str, Tensor]:
        images, source = features.tensor_split([self.prototypes.shape[1]], dim=1)
        branches = {"source-branch": source, "vision-language": self.image_head(images)}
        return branches | {"image-only": self.mix(*branches.values())}

    def _for_source(self, pixels: Tensor) -> Tensor:
        size, colours = self.config.source_size, pixels.new_tensor(self.config.source_pixels)
        if pixels.shape[-1] not in (1, size):
            pixels = F.interpolate(pixels, size, mode="bilinear")
        return (colours[:, :3, None, None] * pixels[:, None]).sum(dim=2) + colours[:, 3, None, None]


def _colour_map(model: SffdaForImageClassification | StockClassifier) -> Tensor:
    """The 4 × 4 affine map from a colour to a model's pixel values, as its processor shows it on plain images."""
    images = [Image.new("RGB", (8, 8), colour) for colour in ("#f00", "#0f0", "#00f", "#000")]
    values = model.image_processor(images, return_tensors="pt").pixel_values.double()
    red_green_blue, black = values[..., model.image_size // 2, model.image_size // 2].split(3)
    return torch.cat([torch.cat([red_green_blue - black, black]).T, torch.eye(4)[3:]])
