"""The configuration of an adapted classifier."""

from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

FORMAT_VERSION = 1  # An option added since has a default that reads earlier checkpoints as they were written.


class SffdaConfig(PreTrainedConfig):
    """A vision-language backbone and the classes that it tells apart.

    Args:
        vlm_config: The `CLIPConfig` or `SiglipConfig` of the backbone.
        class_prompts: For each class in `id2label`, the sentences whose mean embedding is its anchor.
        has_student: Whether the student head has been trained.
        student_reads_captions: Whether that head takes a caption's embedding beside the image's.
        base_model: The Hub id of the backbone, if it came from the Hub.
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
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format {format_version} and this sffda reads up to {FORMAT_VERSION}. "
                "Upgrade sffda."
            )
        self.vlm_config = AutoConfig.for_model(**vlm_config) if isinstance(vlm_config, dict) else vlm_config
        self.class_prompts = class_prompts
        self.has_student = has_student
        self.student_reads_captions = student_reads_captions
        self.base_model = base_model
        self.format_version = format_version
        # The base class writes this into the backbone's config, which would undo the choice of a loaded backbone.
        kwargs.setdefault("attn_implementation", self.vlm_config._attn_implementation)
        super().__init__(**kwargs)
