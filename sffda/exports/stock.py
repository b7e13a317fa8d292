"""`--format stock`: the backbone alone."""

from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from sffda.classifiers import SffdaForImageClassification
from sffda.encoders.backbones import DUAL_ENCODERS
from sffda.encoders.stock import SAFE_LOADING
from sffda.errors import UserError
from sffda.exports.base import Exported, usage_with_pixels, write_json

_USAGE = """import json
from pathlib import Path

from transformers import AutoModel, AutoTokenizer

model = AutoModel.from_pretrained(path)
prompts = json.loads(Path(path, "class_prompts.json").read_bytes())
padding = {"padding": "max_length", "max_length": model.config.text_config.max_position_embeddings, "truncation": True}
texts = [each[0].lower() for each in prompts.values()]
ids = AutoTokenizer.from_pretrained(path)(texts, return_tensors="pt", **padding)
logits = model(input_ids=ids.input_ids, **pixels.convert_to_tensors("pt")).logits_per_image  # in the prompts' order"""


def write_stock(model: SffdaForImageClassification, folder: Path) -> Exported:
    """The adapted towers as transformers' own dual encoder, which classifies zero-shot."""
    if model.config.vlm_config.model_type not in DUAL_ENCODERS:
        raise UserError("transformers has no stock class for this backbone. Choose --format onnx.")
    length = model.text.length  # This loads the text tower, if the checkpoint has none.
    for part in (model.vlm, model.image_processor, model.tokenizer):
        part.save_pretrained(folder)
    prompts = dict(zip(model.class_names, model.config.class_prompts, strict=False))
    write_json(folder / "class_prompts.json", prompts)

    stock = AutoModel.from_pretrained(folder, **SAFE_LOADING)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
    ids = tokenizer([prompt.lower() for group in prompts.values() for prompt in group], **options).input_ids
    texts = torch.cat([stock.get_text_features(input_ids=some).pooler_output for some in ids.split(64)])
    anchors = model.pool_prompts(F.normalize(texts, dim=1))

    head = model.image_head
    fitted = head.bias.any() or F.cosine_similarity(head.weight, anchors).min() < 0.999
    extras = {
        "the fitted image-only head": fitted,
        "the student head": model.has_student,
        "the source branch": len(model.image_encoders) > 1,
        'the answer "unknown"': len(model.class_names) > len(prompts),
    }
    return Exported(
        lambda pixels: stock.get_image_features(**pixels).pooler_output @ anchors.T,
        model.vision,
        usage_with_pixels(_USAGE, model.config.image_size),
        [name for name, present in extras.items() if present],
    )
