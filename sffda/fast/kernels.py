"""A block's three costly operations. On x86 processors they take faster routes to the same values."""

import platform
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROWS_THAT_REPAY_PACKING = 768
_MAX_CHANNELS = 2048  # With many more, the convolution is four times slower.
_PLAIN = (0, 0), (1, 1), (1, 1), 1, "none", (), ""  # its padding, stride, dilation, groups and activation
_FUSED_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}


def compute_dtype(inputs: Tensor) -> torch.dtype:
    device = inputs.device.type
    casting = not inputs.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casting else inputs.dtype


def linear(layer: Any, inputs: Tensor) -> Tensor:
    """`layer(inputs)`."""
    if not _suits_onednn(layer, inputs):
        return layer(inputs)
    return _Linear.apply(inputs.to(compute_dtype(inputs)), layer.weight, layer.bias)


def feed_forward(mlp: Any, inputs: Tensor) -> Tensor:
    """`mlp(inputs)`."""
    activation = mlp.config.hidden_act
    first = mlp.fc1
    second = mlp.fc2
    if not (_suits_onednn(first, inputs) and _suits_onednn(second, inputs)):
        return mlp(inputs)
    inputs = inputs.to(compute_dtype(inputs))
    if activation == "quick_gelu" and _rows(inputs) > first.out_features:
        # It is silu(1.702 x) / 1.702, and here the weights are smaller than what they would scale.
        hidden = F.silu(_Linear.apply(inputs, 1.702 * first.weight, 1.702 * first.bias))
        return _Linear.apply(hidden, second.weight / 1.702, second.bias)
    if activation in _FUSED_GELUS and not torch.is_grad_enabled() and not _has_only_avx2():
        return linear(second, _product(inputs, first.weight, first.bias, gelu=_FUSED_GELUS[activation]))
    function = _tanh_gelu if activation == "gelu_pytorch_tanh" else mlp.activation_fn
    return linear(second, function(linear(first, inputs)))


def _tanh_gelu(inputs: Tensor) -> Tensor:
    """torch's tanh is slow, and (1 + tanh u) / 2 is sigmoid 2u."""
    slope = 2 * (2 / torch.pi) ** 0.5
    factor = torch.addcmul(torch.tensor(slope), inputs, inputs, value=0.044715 * slope)
    return (
        inputs * torch.sigmoid(inputs * factor) if factor.requires_grad else factor.mul_(inputs).sigmoid_().mul_(inputs)
    )


def _rows(inputs: Tensor) -> int:
    return inputs.numel() // inputs.shape[-1]


def attention(query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool) -> Tensor:
    """`scaled_dot_product_attention`. Written out, it is up to three times faster in bf16 on a CPU."""
    if query.device.type != "cpu" or compute_dtype(query) != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=causal)
    scores = (query * query.shape[-1] ** -0.5) @ key.contiguous().transpose(-1, -2)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return F.dropout(scores.softmax(dim=-1), dropout) @ value


def _suits_onednn(layer: Any, inputs: Tensor) -> bool:
    if inputs.device.type != "cpu" or type(layer) is not nn.Linear:
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.backends.mkldnn.enabled:
        return False
    return has_onednn(compute_dtype(inputs))


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    """Whether torch's private oneDNN operations are there, and right. Any release may change them."""
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return False
    inputs = torch.linspace(-1, 1, 4 * _ROWS_THAT_REPAY_PACKING, device="cpu").view(-1, 4).to(dtype)
    try:
        if dtype != torch.float32 and not (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            return False
        gelu = None if _has_only_avx2() else "none"
        ours = _product(inputs, inputs[:4], inputs[0], gelu)
    except AttributeError, RuntimeError, TypeError:
        return False
    theirs = F.linear(inputs, inputs[:4], inputs[0])
    return torch.allclose(ours.float(), (F.gelu(theirs) if gelu else theirs).float(), atol=0.05)


@cache
def _has_only_avx2() -> bool:
    """There oneDNN's convolutions are a third faster than any product of torch's, and its fused GELU is slow."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str | None = None) -> Tensor:
    """`F.linear` by oneDNN, which beats torch's default on AMD, and anywhere once the weight is in its layout."""
    rows = _rows(inputs)
    weight = weight.to(inputs.dtype)
    bias = None if bias is None else bias.to(inputs.dtype)
    if _has_only_avx2() and not gelu:
        return _product_by_convolution(inputs, weight, bias)
    if rows >= _ROWS_THAT_REPAY_PACKING:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "gelu" if gelu else "none", [], gelu or "")


def _product_by_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The rows are the pixels of an image, and the weight a 1 × 1 kernel."""
    parts = -(-weight.shape[1] // _MAX_CHANNELS)
    total = None
    for values, kernel in zip(inputs.chunk(parts, dim=-1), weight.chunk(parts, dim=1), strict=True):
        image = values.contiguous().view(1, 1, -1, values.shape[-1]).permute(0, 3, 1, 2)
        kernel = kernel.contiguous()[:, :, None, None]
        result = torch.ops.mkldnn._convolution_pointwise(image, kernel, bias if total is None else None, *_PLAIN)
        total = result if total is None else total.add_(result)
    assert total is not None
    return total.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(inputs.dtype)
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        inputs = inputs.flatten(0, -2)
        return (
            _product(gradient, weight.T) if for_inputs else None,
            _weight_gradient(rows, inputs) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """Over many rows, the product is faster with the wider matrix on the left."""
    swap = inputs.shape[1] > gradient.shape[1] and len(inputs) > inputs.shape[1]
    return (inputs.T @ gradient).T if swap else gradient.T @ inputs
