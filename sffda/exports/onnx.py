"""`--format onnx`: the image-only classifier as an ONNX graph, and how to trace and run one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from sffda.classifiers import SffdaForImageClassification
from sffda.errors import UserError
from sffda.exports.base import Exported, Pixels, usage_with_pixels, write_json

GRAPH = "model.onnx"
_USAGE = """import onnxruntime

session = onnxruntime.InferenceSession(f"{path}/model.onnx")
(logits,) = session.run(None, dict(pixels))  # in the order of id2label in config.json"""


class Session:
    """A graph in ONNX Runtime, from tensors to tensors by name. It has as many threads as torch, for a fair race."""

    def __init__(self, graph: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads would slow torch's.
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = [output.name for output in self.session.get_outputs()]
        outputs = self.session.run(names, {name: values.numpy() for name, values in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))


def write_onnx(model: SffdaForImageClassification, folder: Path) -> Exported:
    """The image-only classifier, from `pixel_values` to `logits`, for any batch size."""
    trace(_ImageOnly(model), example_pixels(model), ["logits"]).save(folder / GRAPH)
    return finish_onnx(model, folder)


def finish_onnx(model: SffdaForImageClassification, folder: Path) -> Exported:
    """Add the processor and the class names to the graph in `folder`, and load it."""
    model.image_processor.save_pretrained(folder)
    write_json(folder / "config.json", {"id2label": model.config.id2label})
    session = Session(folder / GRAPH)
    return Exported(
        lambda pixels: session(pixels)["logits"],
        model.vision,
        usage_with_pixels(_USAGE, model.config.image_size),
        ["the student head"] if model.has_student else [],
    )


def example_pixels(model: SffdaForImageClassification) -> Pixels:
    if model.config.vlm_config.model_type == "siglip2":
        raise UserError("NaFlex's shapes depend on the image, which ONNX cannot express. Use the checkpoint itself.")
    return {"pixel_values": torch.zeros(2, 3, *[model.config.image_size] * 2)}


def trace(module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str]) -> Any:
    """The ONNX program of a module that takes the example's tensors in order, for any batch size."""
    inputs = tuple(example.values())
    batch = {0: torch.export.Dim("batch")}
    options: dict[str, Any] = {"input_names": list(example), "output_names": list(outputs)}
    shapes = torch.export.ShapesCollection()
    for each in inputs:
        shapes[each] = batch
    options["dynamic_shapes"] = shapes.dynamic_shapes(module, inputs)
    program = torch.onnx.export(module.eval(), inputs, dynamo=True, verbose=False, **options)
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    return program


class _ImageOnly(nn.Module):
    def __init__(self, model: SffdaForImageClassification) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values).logits
