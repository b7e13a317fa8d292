"""The classifier of a checkpoint, with fast encoders, and with what making, training and publishing one need."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sffda import fast
from sffda.classifiers.encoders import HasEncoders
from sffda.classifiers.publishing import code_files, read_documents, upload
from sffda.config.files import read_config
from sffda.data.preprocessing import Preprocessor
from sffda.data.prompts import DEFAULT_TEMPLATE, UNKNOWN, fill_templates, spoken
from sffda.encoders.backbones import full_name, load_dual_encoder, model_type
from sffda.encoders.base import Inputs
from sffda.errors import UserError
from sffda.models import modeling_sffda
from sffda.models.configuration_sffda import SffdaConfig
from sffda.models.heads import Rejection, StudentHead
from sffda.models.modeling_sffda import HUB_OPTIONS, TEXT_MODULES, Views


class SffdaForImageClassification(HasEncoders, modeling_sffda.SffdaForImageClassification):
    """A vision-language backbone with an image-only head, and a student head that also reads a caption."""

    ENCODERS: ClassVar[tuple[str, ...]] = ("vision", "text")
    AUTO_MAP: ClassVar = {
        "AutoConfig": "configuration_sffda.SffdaConfig",
        "AutoModelForImageClassification": "modeling_sffda.SffdaForImageClassification",
    }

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
        backbone = full_name(backbone)
        vlm, image_processor, tokenizer = load_dual_encoder(backbone, hub_options)
        vlm.config.name_or_path = ""  # It may be a local path, which a saved config would publish.
        templates = [template] if isinstance(template, str) else template
        prompts = class_prompts or [fill_templates([spoken(name)], templates) for name in class_names]
        config = SffdaConfig(
            vlm_config=vlm.config,
            class_prompts=[list(group) for group in prompts],
            base_model=None if Path(backbone).exists() else str(backbone),
            has_text_tower=False,
            id2label=dict(enumerate(class_names)),
            label2id={name: index for index, name in enumerate(class_names)},
        )
        model = cls(config, vlm).to(device).eval()
        model.start(image_processor, tokenizer)
        return model

    def start(self, image_processor: Any, tokenizer: Any, prototypes: Tensor | None = None) -> None:
        """Make a new model the zero-shot classifier."""
        self.image_processor = image_processor
        self.tokenizer = tokenizer
        nn.init.zeros_(self.student_head.linear.weight)  # Until it trains, equal runs must save equal weights.
        self.use_anchors(prototypes)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, *args: Any, **kwargs: Any) -> Any:
        source = pretrained_model_name_or_path
        hub_options = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        kind = getattr(kwargs.get("config"), "model_type", None) or model_type(source, hub_options)
        for subclass in cls.__subclasses__():
            if subclass.config_class.model_type == kind != cls.config_class.model_type:
                return subclass.from_pretrained(source, *args, **kwargs)
        loaded = super().from_pretrained(source, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        # Weights mapped from the file lie at odd addresses, where MKL sums in another order and the logits differ.
        encoders = [model.vision, *([model.text] if model.config.has_text_tower else [])]
        last = nn.ModuleList([model.image_head, model.student_head, *(part for each in encoders for part in each.exit)])
        for tensor in (*last.parameters(), *last.buffers()):
            tensor.data = tensor.data.clone()
        model.forget_encoders()
        return loaded

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """With the code that loads it where sffda is not installed. An unchanged text tower is left out."""
        self.config.auto_map = self.AUTO_MAP
        pipeline = {"impl": "pipeline_sffda.SffdaPipeline", "pt": ["AutoModelForImageClassification"]}
        self.config.custom_pipelines = {"image-classification": pipeline}
        self.config.has_text_tower |= self.reads_captions
        left_out = () if self.config.has_text_tower else tuple(f"vlm.{name}." for name in TEXT_MODULES)
        weights = kwargs.get("state_dict") or self.state_dict()
        kwargs["state_dict"] = {name: weight for name, weight in weights.items() if not name.startswith(left_out)}
        super().save_pretrained(save_directory, *args, **kwargs)
        for file in code_files(Path(modeling_sffda.__file__).parent, self.AUTO_MAP):
            shutil.copyfile(file, Path(save_directory, file.name))
        for file in Path(save_directory).glob("model*.safetensors"):  # safetensors lets only the owner read
            shutil.copymode(file.with_name("config.json"), file)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **options: Any) -> str:
        """Upload the checkpoint with its card, and return the commit's URL. A new repository is private by default."""
        with TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            documents = read_documents(self.name_or_path) if self.documents is None else self.documents
            return upload(Path(folder), documents, repo_id, private=private is not False, **options)

    @cached_property
    def vision(self) -> Any:  # type: ignore[override]
        encoder = fast.image_encoder(self.vlm, Preprocessor(self.image_processor, self.config.image_size))
        return encoder.configured(dtype=self.compute_dtype)

    @cached_property
    def text(self) -> Any:
        if self.vlm.text_model is None:
            self.load_text_tower()
        return fast.text_encoder(self.vlm, self.tokenize).configured(dtype=self.compute_dtype)

    def load_text_tower(self, backbone: str | Path | None = None) -> None:
        """Take it from the backbone: by default the one that the config names, or the run.yaml beside that."""
        record = Path(self.name_or_path, "run.yaml")
        backbone = backbone or self.config.base_model or (record.is_file() and read_config(record).get("model")) or None
        if backbone is None or not (self.config.base_model or Path(backbone).exists()):
            raise UserError("This checkpoint has no text tower, and its backbone was a folder that is not at hand.")
        vlm = load_dual_encoder(full_name(backbone), {})[0].to(self.device)
        for name in TEXT_MODULES:
            setattr(self.vlm, name, getattr(vlm, name, None))

    @property
    def has_student(self) -> bool:
        return self.config.has_student

    @property
    def reads_captions(self) -> bool:
        return self.has_student and self.config.student_reads_captions

    def tokenize_prompts(self) -> Tensor:
        """The token ids of all class prompts, class by class."""
        return self.tokenize([prompt for prompts in self.config.class_prompts for prompt in prompts])

    def encode_images(self, images: Inputs) -> Tensor:
        """The unit-length embeddings f of pixel values."""
        return self.vision.encode(images)

    def encode_texts(self, texts: Inputs) -> Tensor:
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
            anchors = self.pool_prompts(torch.cat(list(map(self.encode_texts, self.tokenize_prompts().split(64)))))
        self.prototypes.copy_(anchors)
        self.use_head(anchors, torch.zeros(len(anchors)))

    def use_head(self, weight: Tensor, bias: Tensor) -> None:
        """Set the image-only head. The backbone's temperature will divide the [K, d] `weight`."""
        self.image_head.load_state_dict({"weight": weight, "bias": bias, "temperature": self.temperature})

    def reset_student(self, reads_captions: bool = True) -> None:
        classes, width = self.prototypes.shape
        with torch.random.fork_rng(devices=[]):  # Only the weights below are drawn from the run's seed.
            self.student_head = StudentHead(classes, width, reads_captions).to(self.device).train(self.vlm.training)
        nn.init.normal_(self.student_head.linear.weight, std=0.001)
        self.config.student_reads_captions = reads_captions

    def use_rejection(self, weight: Tensor, threshold: Tensor) -> None:
        """Answer "unknown" where a `Rejection` with these values says so."""
        if not self.config.rejects:
            self.config.rejects = True
            self.config.id2label = dict(enumerate([*self.class_names, UNKNOWN]))
            self.config.label2id = {name: index for index, name in self.config.id2label.items()}
        self.rejection = Rejection(len(weight)).to(self.device)
        self.rejection.load_state_dict({"weight": weight, "threshold": threshold})

    def image_logits(self, views: Views) -> dict[str, Tensor]:
        """The logits of each head that needs no caption, with that of "unknown". The last are `forward`'s."""
        return {name: self.with_unknown(logits, views["backbone"]) for name, logits in self.head_logits(views).items()}

    def baseline_logits(self, views: Views) -> dict[str, Tensor]:
        """Before adaptation, the logits that its result will be compared with."""
        return {"zero-shot": self.image_head(views["backbone"])}

    def _views(self, pixel_values: Tensor, others: dict[str, Any]) -> tuple[Views, Any]:
        """Only the stock forward pass has hidden states, transformers' own checkpointing, and a graph to export."""
        if others or self.training or torch.compiler.is_exporting() or self.config.output_hidden_states:
            return super()._views(pixel_values, others)
        return {name: encoder.encode(pixel_values) for name, encoder in self.image_encoders.items()}, {}
