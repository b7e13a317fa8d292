"""CLIP or SigLIP as a classifier of fixed classes."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import ImageClassifierOutput

from .configuration_sffda import SffdaConfig
from .heads import ImageHead, StudentHead
from .prompts import DEFAULT_TEMPLATE, fill_templates, spoken
from .publishing import read_documents, upload
from .stock import SAFE_LOADING, load_image_processor
from .towers import FAMILIES, Stem, Tower

if TYPE_CHECKING:  # transformers saves and downloads every sibling that this file names.
    from .pipeline_sffda import SffdaPipeline  # noqa: F401

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class SffdaForImageClassification(PreTrainedModel):
    """A `CLIPModel` or `SiglipModel` with an image-only head and a student head that also reads a caption.

    Its `image_processor` and `tokenizer` are loaded and saved with it.

    Attributes:
        documents: The card and the run.yaml that describe these weights, by file name. If it is None, they are
            those beside the checkpoint that was loaded.
    """

    config_class = SffdaConfig
    base_model_prefix = "vlm"
    main_input_name = "pixel_values"
    _supports_sdpa = True

    def __init__(self, config: SffdaConfig, vlm: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.vlm = AutoModel.from_config(config.vlm_config) if vlm is None else vlm
        self.vision, self.text = (tower(self.vlm) for tower in FAMILIES[config.vlm_config.model_type])
        shape = len(config.class_prompts), self.text.exit[-1].out_features
        self.image_head = ImageHead(*shape)
        self.student_head = StudentHead(*shape, config.student_reads_captions)
        self.prototypes = nn.Buffer(torch.zeros(shape))  # g_pac of Eq. 12
        self.image_processor: Any = None
        self.tokenizer: Any = None
        self.documents: dict[str, str] | None = None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, StudentHead):
            init.normal_(module.linear.weight, std=0.001)

    @classmethod
    def from_backbone(
        cls,
        backbone: str | Path,
        class_names: Sequence[str],
        *,
        template: str | Sequence[str] = DEFAULT_TEMPLATE,
        class_prompts: Sequence[Sequence[str]] | None = None,
        device: torch.device | str = "cpu",
        **hub_options: Any,
    ) -> Self:
        """The zero-shot classifier of `class_names`. `class_prompts`, a list for each class, replaces `template`."""
        vlm_config = AutoConfig.from_pretrained(backbone, trust_remote_code=False, **hub_options)
        if vlm_config.model_type not in FAMILIES:
            raise ValueError(f"{backbone} is a {vlm_config.model_type!r} model. Choose a CLIP or SigLIP checkpoint.")
        # An update of 3e-6 would vanish in half-precision weights.
        vlm = AutoModel.from_pretrained(backbone, config=vlm_config, dtype=torch.float32, **SAFE_LOADING, **hub_options)
        vlm.config.name_or_path = ""  # It may be a local path, which a saved config would publish.
        templates = [template] if isinstance(template, str) else template
        prompts = class_prompts or [fill_templates([spoken(name)], templates) for name in class_names]
        config = SffdaConfig(
            vlm_config=vlm.config,
            class_prompts=[list(group) for group in prompts],
            base_model=None if Path(backbone).exists() else str(backbone),
            id2label=dict(enumerate(class_names)),
            label2id={name: index for index, name in enumerate(class_names)},
        )
        model = cls(config, vlm).to(device).eval()
        model._load_processors(backbone, hub_options)
        model.use_anchors()
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **{"use_kernels": False} | kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        model._load_processors(
            pretrained_model_name_or_path, {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
        )
        # Weights mapped from the file lie at odd addresses, where MKL sums in another order and the logits differ.
        last = nn.ModuleList([*model.vision.exit, *model.text.exit, model.image_head, model.student_head])
        for tensor in (*last.parameters(), *last.buffers()):
            tensor.data = tensor.data.clone()
        return loaded

    def _load_processors(self, source: str | Path, hub_options: dict[str, Any]) -> None:
        options = {"trust_remote_code": False, **hub_options}
        self.image_processor = load_image_processor(source, **hub_options)
        self.tokenizer = AutoTokenizer.from_pretrained(source, config=self.config.vlm_config, **options)

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        for processor in (self.image_processor, self.tokenizer):
            processor.save_pretrained(save_directory)
        pipeline = {"impl": "pipeline_sffda.SffdaPipeline", "pt": ["AutoModelForImageClassification"]}
        self.config.custom_pipelines = {"image-classification": pipeline}
        super().save_pretrained(save_directory, *args, **kwargs)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **options: Any) -> str:
        """Upload the checkpoint with its card, and return the commit's URL. A new repository is private by default."""
        with TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            documents = read_documents(self.name_or_path) if self.documents is None else self.documents
            return upload(Path(folder), documents, repo_id, private=private is not False, **options)

    @property
    def towers(self) -> list[Tower]:
        return [self.vision, self.text]

    @property
    def image_towers(self) -> list[Tower]:
        """The towers whose joined outputs are the features of `image_logits`."""
        return [self.vision]

    @property
    def trained_towers(self) -> list[Tower]:
        return self.towers

    @property
    def has_student(self) -> bool:
        return self.config.has_student

    @property
    def reads_captions(self) -> bool:
        return self.has_student and self.config.student_reads_captions

    @property
    def image_size(self) -> int:
        return self.config.vlm_config.vision_config.image_size

    @property
    def class_names(self) -> list[str]:
        return [self.config.id2label[index] for index in range(self.config.num_labels)]

    @property
    def temperature(self) -> Tensor:
        """The backbone's own τ (Eq. 1)."""
        return self.vlm.logit_scale.detach().float().neg().exp().squeeze()

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Token ids as this backbone needs them. A long text is cut and keeps its end token."""
        options = {"padding": "max_length", "max_length": self.text.length, "truncation": True}
        return self.tokenizer(list(texts), split_special_tokens=True, return_tensors="pt", **options).input_ids

    def tokenize_prompts(self) -> Tensor:
        """The token ids of all class prompts, class by class."""
        return self.tokenize([prompt for prompts in self.config.class_prompts for prompt in prompts])

    def encode_images(self, images: Tensor | Stem) -> Tensor:
        """The unit-length embeddings f of pixel values."""
        return self.vision.encode(images)

    def encode_texts(self, texts: Tensor | Stem) -> Tensor:
        """The unit-length embeddings g of token ids."""
        return self.text.encode(texts)

    def pool_prompts(self, embeddings: Tensor) -> Tensor:
        """The [K, d] class anchors, from the embeddings of `tokenize_prompts()`."""
        sizes = [len(prompts) for prompts in self.config.class_prompts]
        if len(embeddings) == len(sizes):
            return embeddings
        return F.normalize(torch.stack([group.mean(dim=0) for group in embeddings.split(sizes)]), dim=-1)

    @torch.no_grad()
    def use_anchors(self, anchors: Tensor | None = None) -> None:
        """Make the image-only head the teacher of Eq. 13, by default on freshly encoded prompts."""
        if anchors is None:
            anchors = self.pool_prompts(
                torch.cat([self.encode_texts(ids) for ids in self.tokenize_prompts().split(64)])
            )
        self.prototypes.copy_(anchors)
        self.image_head.set(anchors, self.temperature)

    def reset_student(self, reads_captions: bool = True) -> None:
        if reads_captions != self.student_head.reads_captions:
            self.student_head = StudentHead(*self.prototypes.shape, reads_captions).to(self.device)
        self.config.student_reads_captions = reads_captions
        self.student_head.reset_parameters()

    def image_logits(self, features: Tensor) -> dict[str, Tensor]:
        """The logits of each head that needs no caption. The last is the one that `forward` gives."""
        return {"image-only": self.image_head(features)}

    def baseline_logits(self, features: Tensor) -> dict[str, Tensor]:
        """Before adaptation, the logits that its result will be compared with."""
        return {"zero-shot": self.image_head(features)}

    def student_logits(self, images: Tensor, captions: Tensor | None) -> Tensor:
        return self.student_head(images, captions)

    def forward(self, pixel_values: Tensor, input_ids: Tensor | None = None, **unused: Any) -> ImageClassifierOutput:
        """The image-only head's logits or, given the images' captions from `tokenize`, the student's."""
        images = self.encode_images(pixel_values)
        if input_ids is None:
            return ImageClassifierOutput(logits=self.image_head(images))
        if not self.config.has_student:
            raise ValueError("This model was adapted without a student head. Call it with pixel_values alone.")
        # A processor called without padding leaves SigLIP's texts short of the length that it was trained on.
        input_ids = F.pad(input_ids, (0, self.text.length - input_ids.shape[1]), value=self.tokenizer.pad_token_id)
        return ImageClassifierOutput(logits=self.student_logits(images, self.encode_texts(input_ids)))
