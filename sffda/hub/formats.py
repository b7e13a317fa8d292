"""Forms of a model that run without our code. Each is written, then loaded again as its users would."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from sffda.errors import UserError
from sffda.models import SffdaForImageClassification
from sffda.models.stock import SAFE_LOADING

Logits = Callable[[Tensor], Tensor]  # of pixel values


@dataclass(frozen=True)
class Exported:
    """`usage` is Python for the card, and `left_out` names what the model has and this form lacks."""

    logits: Logits
    usage: str
    left_out: list[str]


_STOCK_USAGE = """import json

from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

path = "path/to/this/model"
model, prompts = AutoModel.from_pretrained(path), json.load(open(f"{path}/class_prompts.json"))
padding = {"padding": "max_length", "max_length": model.config.text_config.max_position_embeddings, "truncation": True}
ids = AutoTokenizer.from_pretrained(path)([each[0] for each in prompts.values()], return_tensors="pt", **padding)
pixels = AutoImageProcessor.from_pretrained(path)(Image.open("photo.jpg"), return_tensors="pt")
logits = model(input_ids=ids.input_ids, **pixels).logits_per_image  # in the order of the prompts"""

_ONNX_USAGE = """import onnxruntime
from PIL import Image
from transformers import AutoImageProcessor

pixels = AutoImageProcessor.from_pretrained("path/to/this/model")(Image.open("photo.jpg"), return_tensors="np")
session = onnxruntime.InferenceSession("path/to/this/model/model.onnx")
(logits,) = session.run(None, dict(pixels))  # in the order of id2label in config.json"""


def write_stock(model: SffdaForImageClassification, folder: Path) -> Exported:
    """The adapted towers as a `CLIPModel` or `SiglipModel`, which classifies zero-shot."""
    if model.config.vlm_config.model_type not in ("clip", "siglip"):
        raise UserError("transformers has no stock class for this backbone. Choose --format onnx.")
    for part in (model.vlm, model.image_processor, model.tokenizer):
        part.save_pretrained(folder)
    prompts = dict(zip(model.class_names, model.config.class_prompts, strict=False))
    _write_json(folder / "class_prompts.json", prompts)

    stock, tokenizer = AutoModel.from_pretrained(folder, **SAFE_LOADING), AutoTokenizer.from_pretrained(folder)
    options = {"padding": "max_length", "max_length": model.text.length, "truncation": True, "return_tensors": "pt"}
    ids = tokenizer([prompt for group in prompts.values() for prompt in group], **options).input_ids
    texts = torch.cat([stock.get_text_features(input_ids=some).pooler_output for some in ids.split(64)])
    anchors = model.pool_prompts(F.normalize(texts, dim=1))

    head = model.image_head
    fitted = head.bias.any() or F.cosine_similarity(head.weight, anchors).min() < 0.999
    extras = {
        "the fitted image-only head": fitted,
        "the student head": model.has_student,
        "the source branch": len(model.image_towers) > 1,
        'the answer "unknown"': len(model.class_names) > len(prompts),
    }
    return Exported(
        lambda pixels: stock.get_image_features(pixel_values=pixels).pooler_output @ anchors.T,
        _STOCK_USAGE,
        [name for name, present in extras.items() if present],
    )


def write_onnx(model: SffdaForImageClassification, folder: Path) -> Exported:
    """The image-only classifier, from `pixel_values` to `logits`, for any batch size."""
    if not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise UserError("ONNX needs more packages. Run: pip install 'sffda[onnx]'")
    import onnxruntime

    example, batch = torch.zeros(2, 3, model.image_size, model.image_size), {0: torch.export.Dim("batch")}
    options: dict[str, Any] = {"input_names": ["pixel_values"], "output_names": ["logits"], "dynamic_shapes": (batch,)}
    program = torch.onnx.export(_ImageOnly(model).eval(), (example,), dynamo=True, verbose=False, **options)
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.save(folder / "model.onnx")
    model.image_processor.save_pretrained(folder)
    _write_json(folder / "config.json", {"id2label": model.config.id2label})

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    return Exported(
        lambda pixels: torch.from_numpy(session.run(None, {"pixel_values": pixels.numpy()})[0]),
        _ONNX_USAGE,
        ["the text tower", *(["the student head"] if model.has_student else [])],
    )


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class _ImageOnly(nn.Module):
    def __init__(self, model: SffdaForImageClassification) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values).logits


FORMATS = {"stock": write_stock, "onnx": write_onnx}
