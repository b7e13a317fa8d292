"""A block's three costly operations. On x86 processors they take faster routes to the same values."""

import platform
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Stock: TypeAlias = Any  # a module of transformers' CLIP or SigLIP, which name their parts alike

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_ROWS_THAT_REPAY_PACKING = 768
_FUSED_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}


def compute_dtype(inputs: Tensor) -> torch.dtype:
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


def linear(layer: Stock, inputs: Tensor) -> Tensor:
    """`layer(inputs)`."""
    if not _suits_onednn(layer, inputs):
        return layer(inputs)
    return _Linear.apply(inputs.to(compute_dtype(inputs)), layer.weight, layer.bias)


def feed_forward(mlp: Stock, inputs: Tensor) -> Tensor:
    """`mlp(inputs)`."""
    activation, first = mlp.config.hidden_act, mlp.fc1
    if not _suits_onednn(first, inputs):
        return mlp(inputs)
    if activation in _FUSED_GELUS and not torch.is_grad_enabled():
        hidden = _product(inputs.to(compute_dtype(inputs)), first.weight, first.bias, gelu=_FUSED_GELUS[activation])
        return linear(mlp.fc2, hidden)
    hidden = linear(first, inputs)
    if activation == "gelu_pytorch_tanh":  # torch's tanh is slow, and (1 + tanh u) / 2 is sigmoid 2u.
        slope = 2 * (2 / torch.pi) ** 0.5
        hidden = hidden * torch.sigmoid(
            hidden * torch.addcmul(torch.tensor(slope), hidden, hidden, value=0.044715 * slope)
        )
    elif activation == "quick_gelu":
        hidden = F.silu(1.702 * hidden) / 1.702
    else:
        hidden = mlp.activation_fn(hidden)
    return linear(mlp.fc2, hidden)


def attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout: float, causal: bool
) -> Tensor:
    """`scaled_dot_product_attention`. Written out, it is three times faster in bf16 on a CPU."""
    if query.device.type != "cpu" or compute_dtype(query) != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value, visible, dropout, causal)
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return F.dropout(scores.softmax(dim=-1), dropout) @ value


def _suits_onednn(layer: Stock, inputs: Tensor) -> bool:
    if not _HAS_ONEDNN or inputs.device.type != "cpu" or type(layer) is not nn.Linear:
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.backends.mkldnn.enabled:
        return False
    dtype = compute_dtype(inputs)
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str | None = None) -> Tensor:
    """`F.linear` by oneDNN, which beats torch's default on AMD, and anywhere once the weight is in its layout."""
    rows = inputs.numel() // inputs.shape[-1]
    weight = weight.to(inputs.dtype).contiguous()
    if rows >= _ROWS_THAT_REPAY_PACKING:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    bias = None if bias is None else bias.to(inputs.dtype)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "gelu" if gelu else "none", [], gelu or "")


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
        return (
            _product(gradient, weight.T) if for_inputs else None,
            rows.T @ inputs.flatten(0, -2) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )
