"""DPC's classifier: a source model and a vision-language model, answering together."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForImageClassification, PreTrainedModel

from .configuration_sffda import DpcConfig
from .modeling_sffda import SffdaForImageClassification
from .stock import ClassifierTower, StockClassifier
from .towers import Tower


class DpcForImageClassification(SffdaForImageClassification):
    """Its logits are the log of the mean of the two branches' probabilities. Both read one `pixel_values`."""

    config_class = DpcConfig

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
        (our_scale, our_shift), (its_scale, its_shift) = (_affine(each.image_processor) for each in (model, source))
        scale, config = its_scale / our_scale, model.config
        joined = DpcConfig(
            source_config=source.classifier.config,
            source_classes=list(classes),
            source_pixels={"scale": scale.tolist(), "shift": (its_shift - scale * our_shift).tolist()},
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
        config = self.config
        scale, shift = (pixels.new_tensor(config.source_pixels[name]).view(-1, 1, 1) for name in ("scale", "shift"))
        if pixels.shape[-1] not in (1, config.source_size):
            pixels = F.interpolate(pixels, config.source_size, mode="bilinear")
        return pixels * scale + shift


def _affine(processor: object) -> tuple[Tensor, Tensor]:
    """The scale and shift by which a processor takes each channel's bytes to pixel values."""
    rescales, normalises = (getattr(processor, name, False) for name in ("do_rescale", "do_normalize"))
    factor = getattr(processor, "rescale_factor") if rescales else 1.0  # noqa: B009
    moments = [getattr(processor, name) for name in ("image_mean", "image_std")] if normalises else [0.0, 1.0]
    mean, deviation = (torch.tensor(moment, dtype=torch.float64).expand(3) for moment in moments)
    return factor / deviation, -mean / deviation
