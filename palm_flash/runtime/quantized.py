"""Quantized linear layers: our own in int8, and gradients through frozen ones (Dettmers et al. 2023, "QLoRA").

torchao's layers are made for inference: the int4 kernel has no backward pass, and rounding the activations loses their
gradient. The others keep a float copy of the weight until the backward pass. Here the copy is made only then.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from palm_flash.runtime.dtypes import as_input_of, compute_dtype, is_torchao


class Int8Linear(nn.Module):
    """Stands for the matrix `weight * scale[:, None]`. It computes in its input's dtype, and does not learn."""

    weight: Tensor
    scale: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.register_buffer("weight", torch.zeros(out_features, in_features, dtype=torch.int8))
        self.register_buffer("scale", torch.ones(out_features))

    @classmethod
    def from_weight(cls, weight: Tensor) -> "Int8Linear":
        with torch.device("meta"):
            layer = cls(weight.shape[1], weight.shape[0])
        weight = weight.detach().float()
        layer.scale = weight.abs().amax(dim=1).clamp(min=1e-30) / 127
        layer.weight = (weight / layer.scale[:, None]).round().to(torch.int8)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.scale[:, None].to(x.dtype))


def project(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, in the dtype that the layer computes in. torchao's weights keep theirs when a model is cast."""
    x, weight = as_input_of(layer, x), [*layer.parameters(), x][0]
    own = x.to(compute_dtype(weight, x.device)) if is_torchao(weight) else x
    out = _Frozen.apply(own, layer) if x.requires_grad and _is_bare_quantized(layer) else layer(own)
    return out.to(x.dtype) if is_torchao(weight) else out


@torch.no_grad()
def float_matrix(layer: Any, dtype: torch.dtype) -> Tensor:
    """The matrix (out, in) that a quantized linear layer stands for."""
    if type(layer) is Int8Linear:
        return (layer.weight * layer.scale[:, None]).to(dtype)
    if is_torchao(layer.weight) and "dequantize" in vars(type(layer.weight)):
        return layer.weight.dequantize().to(dtype)
    # However it is packed, its outputs for the unit vectors are its columns.
    columns = layer.forward(torch.eye(layer.in_features, dtype=dtype, device=layer.weight.device))
    return (columns if layer.bias is None else columns - layer.bias).T.to(dtype)


def _is_bare_quantized(layer: Any) -> bool:
    """Whether a call is one product with a frozen matrix, and runs no hook."""
    is_linear = type(layer) is nn.Linear and is_torchao(layer.weight) and not layer.weight.requires_grad
    if not (type(layer) is Int8Linear or (is_linear and layer.bias is None)):
        return False
    return not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: nn.Module) -> Tensor:
        ctx.layer = layer
        return layer(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ float_matrix(ctx.layer, gradient.dtype), None
