"""The parallel block on Triton kernels. It computes what `block.py` does; read that first.

Two autograd functions stand on either side of attention. Each of the large activations is written once, and their
gradients meet in one buffer with no concatenation. Of a block's activations only the input, the projection and
attention's own are kept: the backward kernels recompute the norm's output and the hidden layer as they pass.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from palm_flash import kernels
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.norm import LAYER_NORM_EPS, QK_NORM_EPS, LayerNorm, compute_dtype

MIN_TOKENS = 1024  # on fewer, launches cost more than memory traffic, and a short call is spared the compilation


def is_plain(module: nn.Module) -> bool:
    """Whether reading a layer's weight is as good as calling it. Not so for fp8, offloaded, sharded or hooked ones."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or "forward" in vars(module)
    return type(module) in (nn.Linear, nn.Embedding, LayerNorm) and not hooked and type(module.weight) is nn.Parameter


def covers(config: PaLMConfig, dtype: torch.dtype) -> bool:
    """Whether the kernels have tiles for this shape and dtype."""
    fits = config.dim % 128 == 0 and config.dim_head in (32, 64, 128, 256)
    return config.flash_attn and fits and dtype in (torch.bfloat16, torch.float16)


def _takes(x: Tensor, config: PaLMConfig) -> bool:
    return kernels.usable(x) and covers(config, x.dtype) and x.shape[0] * x.shape[1] >= MIN_TOKENS


def applies(layer: Any, x: Tensor, rotary: Tensor) -> bool:
    return (
        _takes(x, layer.config)
        and rotary.ndim == 3  # all rows share their positions
        and all(is_plain(module) for module in layer.children())
        and all(compute_dtype(linear.weight, x.device) == x.dtype for linear in (layer.proj_in, layer.proj_out))
    )


def block(layer: Any, x: Tensor, rotary: Tensor, attention: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    config: PaLMConfig = layer.config
    dropout, residual_dropout = (config.ff_dropout, config.residual_dropout) if layer.training else (0.0, 0.0)
    seed = torch.randint(2**31, (1,), device=x.device) if dropout else rotary
    weights = layer.norm.weight, layer.proj_in.weight, layer.qk_gain
    rows = x.flatten(0, 1).contiguous()
    residual, q, k, v, proj, hidden = _Open.apply(rows, *weights, rotary, seed, config, dropout)
    attended = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
    attended = attended.reshape(len(rows), -1).contiguous()
    closing = attended, proj, hidden, layer.proj_out.weight, seed, dropout
    if residual_dropout:
        return (residual + F.dropout(_Close.apply(None, *closing), residual_dropout)).view_as(x)
    return _Close.apply(residual, *closing).view_as(x)


def norm(layer: LayerNorm, x: Tensor, config: PaLMConfig) -> Tensor:
    """`layer(x)`, on the kernel where it applies."""
    if not (_takes(x, config) and is_plain(layer)):
        return layer(x)
    return _Norm.apply(x.flatten(0, 1).contiguous(), layer.weight).view_as(x)


def _weight_gradient(d_out: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    return d_out.T @ inputs if dtype == inputs.dtype else kernels.wide_product(d_out.T, inputs)


def _place(attended: Tensor, hidden: Tensor) -> None:
    # A strided copy moves one element a thread, so wider elements make it several times faster.
    hidden[:, : attended.shape[1]].view(torch.int64).copy_(attended.view(torch.int64))


class _Open(torch.autograd.Function):
    """x -> a copy of x, q, k, v, the projection, and the hidden layer with its gated columns filled."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        weight: Tensor,
        qk_gain: Tensor | None,
        rotary: Tensor,
        seed: Tensor,
        config: PaLMConfig,
        dropout: float,
    ) -> tuple[Tensor, ...]:
        from palm_flash.kernels.norm import norm
        from palm_flash.kernels.rotary import split_qkv
        from palm_flash.kernels.swiglu import project_swiglu

        residual, w_in = torch.empty_like(x), weight.to(x.dtype).contiguous()
        normed = norm(x, gain, LAYER_NORM_EPS, copy=residual)
        proj, hidden = project_swiglu(normed, w_in, config.ff_width, config.attn_width, dropout, seed)
        ctx.save_for_backward(x, gain, w_in, qk_gain, rotary, proj)
        ctx.weight_dtype = weight.dtype
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return residual, *split_qkv(proj, rotary, qk_gain, config.heads, QK_NORM_EPS), proj, hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_residual: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from palm_flash.kernels.norm import norm_backward
        from palm_flash.kernels.rotary import split_qkv_backward

        x, gain, w_in, qk_gain, rotary, proj = ctx.saved_tensors
        d_q, d_k, d_v, d_proj, _ = gradients  # `_Close` left the q, k and v columns of d_proj for this to fill
        d_qk_gain = split_qkv_backward(d_q, d_k, d_v, proj, rotary, qk_gain, QK_NORM_EPS, d_proj)
        normed = d_proj @ w_in  # its gradient, until the next line
        d_x, d_gain = norm_backward(normed, d_residual.contiguous(), x, gain, LAYER_NORM_EPS)
        d_weight = _weight_gradient(d_proj, normed, ctx.weight_dtype) if ctx.needs_input_grad[2] else None
        return d_x, d_gain, d_weight, d_qk_gain, None, None, None, None


class _Close(torch.autograd.Function):
    """Complete the hidden layer with attention's output, and add its output projection to `residual` in place."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor | None,
        attended: Tensor,
        proj: Tensor,
        hidden: Tensor,
        weight: Tensor,
        seed: Tensor,
        dropout: float,
    ) -> Tensor:
        w_out = weight.to(hidden.dtype).contiguous()
        ctx.save_for_backward(attended, proj, w_out, seed)
        ctx.weight_dtype, ctx.dropout = weight.dtype, dropout
        _place(attended, hidden)
        if residual is None:
            return hidden @ w_out.T
        ctx.mark_dirty(residual)
        return residual.addmm_(hidden, w_out.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        from palm_flash.kernels.swiglu import project_swiglu_backward

        attended, proj, w_out, seed = ctx.saved_tensors
        d_out, HD = d_out.contiguous(), attended.shape[1]
        d_proj, hidden = project_swiglu_backward(d_out, w_out, proj, w_out.shape[1] - HD, ctx.dropout, seed)
        d_weight = None
        if ctx.needs_input_grad[4]:
            _place(attended, hidden)
            d_weight = _weight_gradient(d_out, hidden, ctx.weight_dtype)
        return d_out if ctx.needs_input_grad[0] else None, d_out @ w_out[:, :HD], d_proj, None, d_weight, None, None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        from palm_flash.kernels.norm import norm

        ctx.save_for_backward(x, gain)
        return norm(x, gain, LAYER_NORM_EPS)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        from palm_flash.kernels.norm import norm_backward

        x, gain = ctx.saved_tensors
        return norm_backward(d_out.clone(memory_format=torch.contiguous_format), None, x, gain, LAYER_NORM_EPS)
