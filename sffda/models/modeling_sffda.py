"""A vision-language backbone as a classifier of fixed classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput

# A checkpoint may be loaded by transformers 5.17, whose top level demands torchvision for this name.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import can_return_tuple

from .configuration_sffda import SffdaConfig
from .heads import ImageHead, Rejection, StudentHead
from .modeling_open_clip import OpenClipConfig, OpenClipModel

if TYPE_CHECKING:  # transformers saves and downloads every sibling that this file names.
    from .pipeline_sffda import SffdaPipeline  # noqa: F401

TEXT_MODULES = ("text_model", "text_projection")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
Views = dict[str, Tensor]  # what each image encoder makes of the same images


class SffdaForImageClassification(PreTrainedModel):
    """An image-only head and a student that also reads a caption. Its processor and tokenizer are saved with it."""

    config_class: type[SffdaConfig] = SffdaConfig
    base_model_prefix = "vlm"
    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    _supports_sdpa = True

    def __init__(self, config: SffdaConfig, vlm: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        build = OpenClipModel if isinstance(config.vlm_config, OpenClipConfig) else AutoModel.from_config
        self.vlm = build(config.vlm_config) if vlm is None else vlm
        for name in TEXT_MODULES if vlm is None and not config.has_text_tower else ():
            setattr(self.vlm, name, None)
        width = getattr(config.vlm_config, "projection_dim", None) or config.vlm_config.vision_config.hidden_size
        shape = len(config.class_prompts), width
        self.image_head = ImageHead(*shape)
        self.student_head = StudentHead(*shape, config.student_reads_captions)
        self.register_module("rejection", Rejection(width) if config.rejects else None)
        self.prototypes = nn.Buffer(torch.zeros(shape))  # the classes' text embeddings
        self.post_init()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, *args: Any, **kwargs: Any) -> Any:
        """With `needs_tokenizer=False`, one is loaded only for a student that reads captions. It can take seconds."""
        source = pretrained_model_name_or_path
        needs_tokenizer = kwargs.pop("needs_tokenizer", True)
        options = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs} | {"trust_remote_code": False}
        loaded = super().from_pretrained(source, *args, **{"use_kernels": False} | kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        model.image_processor = AutoImageProcessor.from_pretrained(source, backend="pil", **options)
        if needs_tokenizer or (model.config.has_student and model.config.student_reads_captions):
            model.tokenizer = AutoTokenizer.from_pretrained(source, config=model.config.vlm_config, **options)
        return loaded

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        self.image_processor.save_pretrained(save_directory)
        self.tokenizer.save_pretrained(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **options: Any) -> str:
        return super().push_to_hub(repo_id, private=private is not False, **options)

    @property
    def class_names(self) -> list[str]:
        return [self.config.id2label[index] for index in range(self.config.num_labels)]

    @property
    def temperature(self) -> Tensor:
        return self.vlm.logit_scale.detach().float().neg().exp().squeeze()

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Token ids, in lower case since SigLIP 2 knows no other. A long text is cut and keeps its end token."""
        length = self.config.vlm_config.text_config.max_position_embeddings
        options = {"max_length": length, "truncation": True, "split_special_tokens": True}
        rows = self.tokenizer([text.lower() for text in texts], **options).input_ids
        return torch.tensor([row + [self._padding] * (length - len(row)) for row in rows])

    @property
    def _padding(self) -> int:
        return getattr(self.config.vlm_config, "padding_id", self.tokenizer.pad_token_id)

    def encode_texts(self, input_ids: Tensor) -> Tensor:
        return F.normalize(self.vlm.get_text_features(input_ids=input_ids).pooler_output.float(), dim=-1)

    def prototype_logits(self, images: Tensor) -> Tensor:
        return images @ self.prototypes.float().T / self.temperature

    def head_logits(self, views: Views) -> dict[str, Tensor]:
        """The [B, K] logits of each head that needs no caption."""
        return {"image-only": self.image_head(views["backbone"])}

    def with_unknown(self, logits: Tensor, images: Tensor) -> Tensor:
        """If the model answers "unknown": one more logit, which wins exactly where the rejection's is positive."""
        if self.rejection is None:
            return logits
        log_odds = self.rejection(images, self.prototype_logits(images))
        return torch.cat([logits, (logits.amax(dim=1) + log_odds)[:, None]], dim=1)

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **unused: Any,
    ) -> ImageClassifierOutput:
        """The image-only head's logits or, given the images' captions from `tokenize`, the student's."""
        inputs: dict[str, Any] = {"pixel_attention_mask": pixel_attention_mask, "spatial_shapes": spatial_shapes}
        inputs |= {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        views, output = self._views(pixel_values, {name: value for name, value in inputs.items() if value is not None})
        if input_ids is None:
            logits = self.head_logits(views)["image-only"]
        elif not self.config.has_student:
            raise ValueError("This model was adapted without a student head. Call it with pixel_values alone.")
        else:
            # A processor called without padding leaves SigLIP's texts short of the length that it was trained on.
            missing = self.config.vlm_config.text_config.max_position_embeddings - input_ids.shape[1]
            input_ids = F.pad(input_ids, (0, missing), value=self._padding)
            captions = self.encode_texts(input_ids) if self.student_head.reads_captions else None
            logits = self.student_head(views["backbone"], captions)
        logits = self.with_unknown(logits, views["backbone"])
        loss = None if labels is None else F.cross_entropy(logits, labels)
        return ImageClassifierOutput(loss, logits, output.get("hidden_states"), output.get("attentions"))

    def _views(self, pixel_values: Tensor, others: dict[str, Any]) -> tuple[Views, Any]:
        """With the backbone's own output."""
        output = self.vlm.get_image_features(pixel_values=pixel_values, **others)
        return {"backbone": F.normalize(output.pooler_output.float(), dim=-1)}, output
