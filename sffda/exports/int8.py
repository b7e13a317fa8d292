"""`--format int8`: the ONNX classifier with int8 linear layers, and its heads fitted again to their features."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from sffda.classifiers import SffdaForImageClassification
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.exports.base import Exported, pixel_batches
from sffda.exports.onnx import GRAPH, Session, example_pixels, finish_onnx, trace
from sffda.exports.quantization import quantize
from sffda.features.extraction import extract
from sffda.hardware import choose_hardware
from sffda.models.modeling_sffda import Views
from sffda.progress import progress_bar
from sffda.solvers.distillation import fit_correction

CALIBRATION_IMAGES = 16


def trace_encoders(model: SffdaForImageClassification) -> ir.Model:
    """The float graph from `pixel_values` to each view. Of the last block, it has only what the pooled token needs."""
    if any(isinstance(module, nn.BatchNorm2d) for module in model.vlm.modules()):
        raise UserError("int8 is for transformers, and this backbone is convolutional. Choose --format onnx or small.")
    return trace(_Encoders(model.cpu()), example_pixels(model), list(model.image_encoders)).model


def write_int8(model: SffdaForImageClassification, folder: Path, encoders: ir.Model, target: Target) -> Exported:
    """From the graph of `trace_encoders`. It is fitted to the float model on the target's images, all readable."""
    calibration = target.select(target.sample(CALIBRATION_IMAGES))
    quantized = ir.to_proto(quantize(encoders, pixel_batches(model.vision, calibration, size=1)))
    rounded = encode(quantized, model, target)
    exact = extract(model.on_device(choose_hardware()), target, range(len(target))).features.views
    corrections = {name: fit_correction(view, exact[name]) for name, view in rounded.items()}

    example = {name: torch.ones(2, view.shape[1]) for name, view in rounded.items()}
    heads = trace(_Heads(model.cpu(), corrections), example, ["logits"]).model_proto
    heads = onnx.compose.add_prefix(heads, "head/", rename_outputs=False)
    joints = [(name, f"head/{name}") for name in rounded]
    onnx.save(onnx.compose.merge_models(quantized, heads, joints), folder / GRAPH)
    return finish_onnx(model, folder)


def encode(graph: onnx.ModelProto, model: SffdaForImageClassification, target: Target) -> Views:
    """What a graph of the model's encoders makes of the target's images."""
    session = Session(graph.SerializeToString())
    batches = []
    with progress_bar("Encoding in int8", len(target), "image") as bar:
        for pixels in pixel_batches(model.vision, target):
            batches.append(session(pixels))
            bar.update(len(pixels["pixel_values"]))
    return {name: torch.cat([batch[name] for batch in batches]) for name in model.image_encoders}


class _Encoders(nn.Module):
    def __init__(self, model: SffdaForImageClassification) -> None:
        super().__init__()
        self.model = model
        self.encoders = list(model.image_encoders.values())

    def forward(self, pixel_values: Tensor) -> Sequence[Tensor]:
        return [encoder.encode(pixel_values) for encoder in self.encoders]


class _Heads(nn.Module):
    """The model's own heads behind a linear correction of each view, so that any rejection is fitted again too."""

    def __init__(self, model: SffdaForImageClassification, corrections: dict[str, Tensor]) -> None:
        super().__init__()
        self.model = model
        self.corrections = corrections

    def forward(self, *views: Tensor) -> Tensor:
        pairs = zip(self.corrections.items(), views, strict=True)
        corrected = {name: view @ correction for (name, correction), view in pairs}
        return self.model.image_logits(corrected)["image-only"]
