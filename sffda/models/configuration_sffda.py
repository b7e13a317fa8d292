"""The configuration of an adapted classifier."""

from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, AutoConfig, CLIPTextConfig, PreTrainedConfig

FORMAT_VERSION = 1  # An option added since has a default that reads earlier checkpoints as they were written.


class ResNetClipConfig(PreTrainedConfig):
    """CLIP with a ResNet of `layers` bottlenecks in each stage, and `heads` in its attention pooling."""

    model_type = "resnet-clip"
    sub_configs: ClassVar = {"text_config": CLIPTextConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        text_config: CLIPTextConfig | dict[str, Any],
        layers: list[int],
        width: int,
        heads: int,
        image_size: int,
        projection_dim: int,
        **kwargs: Any,
    ) -> None:
        self.text_config = CLIPTextConfig(**text_config) if isinstance(text_config, dict) else text_config
        self.layers, self.width, self.heads = layers, width, heads
        self.image_size, self.projection_dim = image_size, projection_dim
        super().__init__(**kwargs)


class SffdaConfig(PreTrainedConfig):
    """A vision-language backbone and the classes that it tells apart.

    Args:
        vlm_config: The `CLIPConfig`, `SiglipConfig` or `ResNetClipConfig` of the backbone.
        class_prompts: For each class in `id2label`, the sentences whose mean embedding is its anchor.
        has_student: Whether the student head has been trained.
        student_reads_captions: Whether that head takes a caption's embedding beside the image's.
        base_model: The Hub id of the backbone, if it came from the Hub.
        rejects: Whether the last of `id2label` is "unknown", the answer for an image of none of the other classes.
        format_version: The version of the checkpoint's layout.
    """

    model_type = "sffda"
    sub_configs: ClassVar = {"vlm_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        vlm_config: PreTrainedConfig | dict[str, Any],
        class_prompts: list[list[str]],
        has_student: bool = False,
        base_model: str | None = None,
        format_version: int = FORMAT_VERSION,
        student_reads_captions: bool = True,
        rejects: bool = False,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format {format_version} and this sffda reads up to {FORMAT_VERSION}. "
                "Upgrade sffda."
            )
        self.vlm_config = _built(vlm_config)
        self.class_prompts = class_prompts
        self.has_student = has_student
        self.student_reads_captions = student_reads_captions
        self.rejects = rejects
        self.base_model = base_model
        self.format_version = format_version
        # The base class writes this into the backbone's config, which would undo the choice of a loaded backbone.
        kwargs.setdefault("attn_implementation", self.vlm_config._attn_implementation)
        super().__init__(**kwargs)


class DpcConfig(SffdaConfig):
    """An `SffdaConfig` with a source classifier beside the backbone.

    Args:
        source_config: That classifier's own config.
        source_classes: For each of our classes, its position in that classifier's logits.
        source_pixels: The 3 × 4 affine map of each colour, from our pixel values to that classifier's.
        source_size: The side of its images.
        source_share: Its weight in the answer: a half, or 0 or 1 where a branch is left out.
    """

    model_type = "sffda-dpc"
    sub_configs: ClassVar = {"vlm_config": AutoConfig, "source_config": AutoConfig}

    def __init__(
        self,
        source_config: PreTrainedConfig | dict[str, Any],
        source_classes: list[int],
        source_pixels: list[list[float]],
        source_size: int,
        source_share: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.source_config, self.source_classes = _built(source_config), source_classes
        self.source_pixels, self.source_size, self.source_share = source_pixels, source_size, source_share
        # Any classifier can run eagerly, and on a CPU in bf16 that is the faster way too.
        kwargs.setdefault("attn_implementation", "eager")
        super().__init__(**kwargs)


def _built(config: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    if not isinstance(config, dict):
        return config
    kind = ResNetClipConfig if config["model_type"] == "resnet-clip" else CONFIG_MAPPING[config["model_type"]]
    return kind.from_dict(config)
