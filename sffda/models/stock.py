"""Any image classifier of transformers, behind the interface of our own models."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForImageClassification

# At the top level of transformers 5.17, this name demands torchvision, which it does not need.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from .kernels import Stock
from .towers import Stem, Tower

SAFE_LOADING = {"trust_remote_code": False, "use_kernels": False}  # Left unset, kernels may be fetched and run.


def load_image_processor(source: str | Path, **hub_options: Any) -> Any:
    """Left to choose, transformers would resize differently where torchvision is installed."""
    return AutoImageProcessor.from_pretrained(source, backend="pil", trust_remote_code=False, **hub_options)


class ClassifierTower(Tower):
    """A whole classifier as a tower whose output is logits. `split` says what trains, but no stem is cached.

    `renormalise` takes pixel values to those that this classifier expects, and `classes` picks and orders its
    logits.
    """

    has_stem = False

    def __init__(
        self, classifier: Stock, renormalise: Callable[[Tensor], Tensor] = torch.clone, classes: list[int] | None = None
    ) -> None:
        super().__init__(classifier, classifier)
        self.renormalise, self.classes = renormalise, slice(None) if classes is None else classes

    @property
    def blocks(self) -> nn.ModuleList:
        """The heaviest list of modules: a transformer's blocks or a convolutional network's stages."""
        lists = [module for module in self.encoder.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        return nn.ModuleList(max(lists, key=lambda part: sum(map(torch.numel, part.parameters())), default=None))

    @property
    def exit(self) -> list[Stock]:
        return [module for module in self.encoder.modules() if isinstance(module, nn.Linear)][-1:]

    @property
    def modules(self) -> list[Stock]:
        return [self.encoder]

    @property
    def adaptable(self) -> list[Stock]:
        layers = self.blocks.modules()
        return [part for part in layers if type(part) is nn.Linear or (type(part) is nn.Conv2d and part.groups == 1)]

    @property
    def signature(self) -> object:
        colours = self.renormalise(torch.eye(3)[..., None, None]).tolist()
        return self.encoder.config.to_json_string(), colours, self.classes

    def operations(self, start: int | None = None) -> int:
        return 2 * 197 * sum(map(torch.numel, self.blocks[start:].parameters()))  # as if it were a ViT at 224 pixels

    def encode(self, inputs: Tensor | Stem) -> Tensor:
        assert isinstance(inputs, Tensor)
        for module in self.encoder.modules():
            if isinstance(module, nn.BatchNorm2d):  # As in the backbones. A process sees only its share of a batch.
                module.eval()
        with self.autocast(), ExitStack() as stack:
            for block in self.blocks if self.checkpointing and torch.is_grad_enabled() else ():
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
                stack.callback(delattr, block, "forward")
            return self.encoder(pixel_values=self.renormalise(inputs.to(self.device))).logits[:, self.classes].float()


class StockClassifier(nn.Module):
    """A stock checkpoint with its image processor. Prediction needs only its `logits` and `id2label`."""

    has_student = reads_captions = False
    documents: dict[str, str] | None = None

    def __init__(self, classifier: Stock, image_processor: Any) -> None:
        super().__init__()
        self.classifier, self.image_processor = classifier, image_processor
        self.vision = ClassifierTower(classifier)
        self.towers = self.image_towers = self.trained_towers = [self.vision]
        self.image_size: int = image_processor(Image.new("RGB", (8, 8)), return_tensors="pt").pixel_values.shape[-1]

    @classmethod
    def from_pretrained(cls, source: str | Path, **options: Any) -> Self:
        classifier = AutoModelForImageClassification.from_pretrained(
            source, dtype=torch.float32, **SAFE_LOADING, **options
        )
        classifier.config.name_or_path = ""
        vars(classifier.config).pop("label_names", None)  # timm's copy of id2label, which would outlive new labels
        return cls(classifier, load_image_processor(source)).eval()

    @property
    def device(self) -> torch.device:
        return self.classifier.device

    @property
    def class_names(self) -> list[str]:
        return [name for _, name in sorted(self.classifier.config.id2label.items())]

    def image_logits(self, features: Tensor) -> dict[str, Tensor]:
        return {"image-only": features}
