"""The encoders of any model that transformers or open_clip can run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel

from sffda.data.preprocessing import Preprocessor, load_image_processor
from sffda.encoders.base import Encoder, Inputs
from sffda.models.modeling_sffda import TEXT_MODULES

SAFE_LOADING = {"trust_remote_code": False, "use_kernels": False}  # Left unset, kernels may be fetched and run.


def embedding_width(backbone: Any) -> int:
    return getattr(backbone.config, "projection_dim", None) or backbone.config.vision_config.hidden_size


def _keywords(pixels: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    return pixels if isinstance(pixels, dict) else {"pixel_values": pixels}


class ImageEncoder(Encoder):
    """The image tower of a dual encoder. Its embeddings have unit length."""

    def __init__(self, backbone: Any, preprocess: Preprocessor) -> None:
        modules = [module for name, module in backbone.named_children() if name not in TEXT_MODULES]
        super().__init__(backbone, modules, preprocess)

    @property
    def dim(self) -> int:
        return embedding_width(self.backbone)

    def forward(self, inputs: Any) -> Tensor:
        return F.normalize(self.backbone.get_image_features(**_keywords(inputs)).pooler_output.float(), dim=-1)


class TextEncoder(Encoder):
    """The text tower of a dual encoder. Its embeddings have unit length."""

    def __init__(self, backbone: Any, tokenize: Callable[[list[str]], Tensor]) -> None:
        modules = [module for name, module in backbone.named_children() if name in TEXT_MODULES]
        super().__init__(backbone, modules, tokenize, backbone.config.text_config.max_position_embeddings)

    @property
    def dim(self) -> int:
        return embedding_width(self.backbone)

    @property
    def trained(self) -> list[nn.Module]:
        """As in the code of DSSG's authors, the token embeddings, the final norm and the projection stay fixed."""
        return list(self.blocks[self.split :])

    def prefix(self, inputs: Any) -> Inputs:
        return inputs.to(self.device) if self.static_shapes else inputs

    def forward(self, inputs: Any) -> Tensor:
        return F.normalize(self.backbone.get_text_features(input_ids=inputs).pooler_output.float(), dim=-1)


class VisionOnlyEncoder(Encoder):
    """A model without a text tower, such as DINOv2: its class token and mean patch, or its mean feature map."""

    @classmethod
    def from_pretrained(cls, source: str | Path) -> Self:
        backbone = AutoModel.from_pretrained(source, dtype=torch.float32, **SAFE_LOADING).eval()
        if backbone.main_input_name != "pixel_values" or hasattr(backbone, "get_text_features"):
            raise ValueError(f"{source} is not a vision-only model. Choose one such as facebook/dinov2-small.")
        return cls(backbone, [backbone], Preprocessor(load_image_processor(source)))

    @property
    @torch.no_grad()
    def dim(self) -> int:
        sample = self.preprocess(Image.new("RGB", (8, 8)))
        return self.encode(self.preprocess.collate([sample], self.device)).shape[1]

    def forward(self, inputs: Any) -> Tensor:
        hidden = self.backbone(**_keywords(inputs)).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean(dim=(2, 3))
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)


class ClassifierEncoder(Encoder):
    """A whole image classifier, whose output is logits.

    `renormalise` takes pixel values to those that it expects, and `classes` picks and orders its logits.
    """

    def __init__(
        self,
        classifier: Any,
        preprocess: Preprocessor,
        renormalise: Callable[[Tensor], Tensor] = torch.clone,
        classes: list[int] | None = None,
    ) -> None:
        super().__init__(classifier, [classifier], preprocess)
        self.renormalise = renormalise
        self.classes = list(range(classifier.config.num_labels)) if classes is None else classes
        self.picked = slice(None) if classes is None else classes

    @property
    def dim(self) -> int:
        return len(self.classes)

    @property
    def exit(self) -> list[Any]:
        return [module for module in self.backbone.modules() if isinstance(module, nn.Linear)][-1:]

    @property
    def adaptable(self) -> list[nn.Module]:
        layers = (layer for layer in self.blocks.modules() if type(layer) in (nn.Linear, nn.Conv2d))
        return [layer for layer in layers if getattr(layer, "groups", 1) == 1]

    @property
    def signature(self) -> object:
        return super().signature, self.renormalise(torch.eye(3)[..., None, None]).tolist(), self.classes

    def forward(self, inputs: Any) -> Tensor:
        return self.backbone(pixel_values=self.renormalise(inputs)).logits[:, self.picked]
