"""Static int8 quantisation of an ONNX graph's linear layers, in the standard QuantizeLinear form.

A transformer's activations have a few channels hundreds of times as large as the rest, which one 8-bit scale would
round to zero. So each channel is first divided by a factor that its weights take on (SmoothQuant: Xiao et al., 2023).
The scales are fixed, so an image's answer does not depend on the others in its batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from sffda.exports.base import Pixels
from sffda.exports.onnx import GRAPH, Session

ACTIVATION_STEPS = 255
# x86 processors without VNNI add two products in 16 bits, which saturate. 2 * 255 * 63 fits, so weights have 7 bits.
MAX_WEIGHT = 63
SMALLEST_SHARE = 0.1  # of the median channel's size. A channel that is quiet in calibration may not stay so.
TINY = 1e-12


@dataclass(frozen=True)
class Channels:
    """The least, the greatest and the mean value of each channel of an activation."""

    low: Tensor
    high: Tensor
    mean: Tensor

    @classmethod
    def of(cls, activations: Tensor) -> Self:
        tokens = activations.flatten(0, -2)
        return cls(tokens.amin(dim=0), tokens.amax(dim=0), tokens.mean(dim=0))

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        low, high, mean = map(torch.stack, zip(*((part.low, part.high, part.mean) for part in parts), strict=True))
        return cls(low.amin(dim=0), high.amax(dim=0), mean.mean(dim=0))


def quantize(model: ir.Model, calibration: Iterable[Pixels]) -> ir.Model:
    """A copy whose linear layers run in int8, on scales that hold the activations of the `calibration` images."""
    model = model.clone()
    layers: dict[Any, list[ir.Node]] = {}  # by input, which the query, key and value projections share
    for node in filter(_is_linear_on_tokens, model.graph):
        layers.setdefault(node.inputs[0], []).append(node)
    channels = _calibrate(model, list(layers), calibration)
    for activation, products in layers.items():
        _quantize_layers(activation, products, channels[activation])
    RemoveUnusedNodesPass()(model)
    return model


def _is_linear_on_tokens(node: Any) -> bool:
    """Layers that see one pooled token an image cost next to nothing, and stay exact."""
    if node.op_type != "MatMul" or not node.inputs[1].is_initializer():
        return False
    activation, weight = node.inputs
    token_axes = [size for size in activation.shape[:-1] if isinstance(size, int) and size > 1]
    return len(weight.shape) == 2 and bool(token_axes)


def _calibrate(model: ir.Model, activations: list[Any], batches: Iterable[Pixels]) -> dict[Any, Channels]:
    outputs = list(model.graph.outputs)
    model.graph.outputs[:] = activations
    with TemporaryDirectory() as folder:
        ir.save(model, Path(folder, GRAPH), external_data="weights")  # One ONNX file holds at most 2 GB.
        model.graph.outputs[:] = outputs
        session = Session(Path(folder, GRAPH))
        seen = [{name: Channels.of(values) for name, values in session(batch).items()} for batch in batches]
        del session  # It holds the files open.
    return {activation: Channels.merge(each[activation.name] for each in seen) for activation in activations}


def _quantize_layers(activation: ir.Value, products: list[Any], channels: Channels) -> None:
    """Replace the `products` of one activation with [inputs, outputs] weights."""
    weights = [_tensor(product.inputs[1]) for product in products]
    activation_sizes = _floored(torch.maximum(channels.high, -channels.low))
    weight_sizes = _floored(torch.cat(weights, dim=1).square().mean(dim=1).sqrt())
    smoothing = (activation_sizes / weight_sizes).sqrt()
    low = (channels.low / smoothing).min().clamp(max=0)
    high = (channels.high / smoothing).max().clamp(min=0)
    scale = ((high - low) / ACTIVATION_STEPS).clamp(min=TINY)
    zero_point = (-low / scale).round().to(torch.uint8)

    smoothed = _insert(products[0], "Mul", activation, 1 / smoothing)
    quantized = _insert(products[0], "QuantizeLinear", smoothed, scale, zero_point)
    for product, weight in zip(products, weights, strict=True):
        smooth_weight = weight * smoothing[:, None]
        steps = (smooth_weight.abs().amax(dim=0) / MAX_WEIGHT).clamp(min=TINY)
        integers = (smooth_weight / steps).round().to(torch.int8)
        left = _insert(product, "DequantizeLinear", quantized, scale, zero_point)
        right = _insert(product, "DequantizeLinear", integers, steps, torch.zeros_like(integers[0]), axis=1)
        product.replace_input_with(0, left)
        product.replace_input_with(1, right)
        _add_to_bias(product, (channels.mean / smoothing) @ (smooth_weight - integers * steps))


def _add_to_bias(product: Any, mean_error: Tensor) -> None:
    """Give back what rounding the weights takes from the mean output, if the layer has a bias."""
    for user in product.outputs[0].consumers():
        if user.op_type == "Add" and user.inputs[1].is_initializer():
            user.replace_input_with(1, _constant(product.graph, _tensor(user.inputs[1]) + mean_error))


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=SMALLEST_SHARE * float(sizes.median()) + TINY)


def _tensor(initializer: Any) -> Tensor:
    return torch.tensor(initializer.const_value.numpy())


def _constant(graph: ir.Graph, values: Tensor) -> ir.Value:
    value = ir.Value(name=f"int8_{len(graph.initializers)}", const_value=ir.tensor(values.numpy()))
    graph.register_initializer(value)
    return value


def _insert(before: Any, operator: str, *inputs: ir.Value | Tensor, **attributes: Any) -> ir.Value:
    """The output of a new node."""
    values = [_constant(before.graph, each) if isinstance(each, Tensor) else each for each in inputs]
    node = ir.node(operator, values, attributes)
    node.outputs[0].name = f"int8_{operator}_{len(before.graph)}"
    before.prepend(node)
    return node.outputs[0]
