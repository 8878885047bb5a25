"""The blocks on Triton kernels. They compute what `layers/block.py` and `serial_block.py` do; read those first.

Between the two matrix products everything happens in one buffer, the projection, and in the backward pass in one
more, its gradient. Nothing is concatenated or transposed, and the residual is added by the second product itself.
A serial block is two such stages, one without the feed-forward and one without attention.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from palm_flash.fast import edits, kernels
from palm_flash.fast.graphs import Branch
from palm_flash.fast.train.fp8 import Fp8Linear
from palm_flash.fast.train.products import Pass, ProjectIn, ProjectOut
from palm_flash.fast.train.update import NO_STEP, StepOptions
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter
from palm_flash.layers.norm import RMSNorm
from palm_flash.runtime.dtypes import compute_dtype

GATED_PRODUCTS_UP_TO = 768  # of the width; wider products are long enough for cuBLAS to win
ONE_HOT_UP_TO = 1024  # tokens in the vocabulary


def covers(config: PaLMConfig, dtype: torch.dtype) -> bool:
    """Whether the kernels have tiles for this shape and dtype."""
    has_tiles = config.dim % (128 if config.parallel_block else 64) == config.ff_width % 128 == 0
    fits = has_tiles and config.dim_head in (32, 64, 128, 256)
    return config.flash_attn and fits and dtype in (torch.bfloat16, torch.float16)


def gates_in_products(config: PaLMConfig, step: StepOptions) -> bool:
    """Those kernels take long to launch, so they pay in a graph alone."""
    return step.is_graphed and config.dim <= GATED_PRODUCTS_UP_TO


def takes(x: Tensor) -> bool:
    return kernels.usable(x) and x.dtype.itemsize == 2


def block(
    layer: Any, x: Tensor, rotary: Tensor, attention: Callable[..., Tensor], adapter: Adapter | None = None,
    *, step: StepOptions = NO_STEP,
) -> Tensor:  # fmt: skip
    first, *feed_forward = edits.stages(layer)
    x = _stage(layer, first, x, rotary, attention, adapter, step)
    return _stage(layer, feed_forward[0], x, rotary, None, None, step) if feed_forward else x


def _stage(
    layer: Any, stage: tuple, x: Tensor, rotary: Tensor, attention: Any, adapter: Adapter | None, step: StepOptions
) -> Tensor:
    """x plus what a norm and two products make of it. Between those is attention, SwiGLU, or both."""
    config, (normalize, *linears) = layer.config, stage
    width = config.ff_width if config.parallel_block or attention is None else 0
    dropout, residual_dropout = (config.ff_dropout, config.residual_dropout) if layer.training else (0.0, 0.0)
    seed = torch.randint(2**31, (1,), device=x.device) if dropout and width else rotary
    branch = Branch("weights", step.is_graphed)
    weights = [_matrix(linear, x.dtype) for linear in linears]
    gates_inside = gates_in_products(config, step) and kernels.has_tma(x) and all(map(_is_aligned, weights))
    shared = Pass(width, dropout, seed, branch, gates_inside and width > 0)
    masters = [branch.guarding(step.master(weight)) for weight in weights]
    fp8 = getattr(type(linears[1]), "trains_in_fp8", False) and torch.is_grad_enabled() and adapter is None
    in_place = not residual_dropout and not fp8

    def attended(proj: Tensor, d_peak: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
        if attention is None:
            return proj, proj.new_empty(len(proj), 0)
        q, k, v, proj = _Split.apply(proj, layer.qk_gain, rotary, config, d_peak)
        heads = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
        return proj if width else None, heads.reshape(len(proj), -1).contiguous()

    normed, residual = _Norm.apply(x.flatten(0, 1).contiguous(), normalize.weight, normalize, in_place)
    if fp8:  # it scales a matrix by its largest magnitude. The kernels that write the two wide ones note it here
        peak, d_peak = (x.new_zeros((), dtype=torch.float32) for _ in range(2))
        proj, hidden = attended(Fp8Linear.apply(normed, masters[0], None, d_peak, branch), d_peak)
        hidden = _Gate.apply(proj, hidden, width, dropout, seed, peak, d_peak) if width else hidden
        out = Fp8Linear.apply(hidden, masters[1], peak if width else None, None, branch)
    else:
        lora_in, lora_out = ((None, None), (None, None)) if adapter is None else _factors(adapter)
        proj = ProjectIn.apply(normed, masters[0], step.cast(weights[0], x.dtype), *lora_in, shared)
        weight = step.cast(weights[1], x.dtype)
        out = ProjectOut.apply(residual if in_place else None, *attended(proj), masters[1], weight, *lora_out, shared)
    return (out if in_place else residual + F.dropout(out, residual_dropout)).view_as(x)


def embed(layer: Any, tokens: Tensor) -> Tensor:
    """`layer(tokens)`. A table with fewer rows than there are tokens is cast before the look-up."""
    weight, dtype = layer.weight, compute_dtype(layer.weight, tokens.device)
    if len(weight) >= tokens.numel():
        return layer(tokens)
    return (
        _Embed.apply(tokens, weight, dtype) if len(weight) <= ONE_HOT_UP_TO else F.embedding(tokens, weight.to(dtype))
    )


def norm(layer: Any, x: Tensor) -> Tensor:
    return _Norm.apply(x.flatten(0, 1).contiguous(), layer.weight, layer, False)[0].view_as(x)


def _matrix(linear: Any, dtype: torch.dtype) -> Tensor:
    if parts := edits.int8_parts(linear):
        from palm_flash.fast.kernels.int8 import dequantized

        return dequantized(*parts, dtype)
    return linear.weight


def _is_aligned(weight: Tensor) -> bool:
    """As the copy engine needs. A user's weight may be a transposed view, or part of one flat buffer."""
    return weight.is_contiguous() and weight.storage_offset() % 8 == 0


def _factors(adapter: Adapter) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """LoRA's A and B for each of the two products. Those of q, k and v make one pair, of three times the rank."""
    three = adapter.q, adapter.k, adapter.v
    joined = torch.cat([lora.A for lora in three], dim=1), torch.block_diag(*(lora.B for lora in three))
    return joined, (adapter.out.A, adapter.out.B)


class _Embed(torch.autograd.Function):
    """A look-up whose gradient is one product with the tokens as one-hot rows. PyTorch's would sort them first."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.size = len(weight)
        return F.embedding(tokens, weight.to(dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tokens = ctx.saved_tensors[0].reshape(-1, 1)
        one_hot = d_out.new_zeros(len(tokens), ctx.size).scatter_(1, tokens.long(), 1)
        return None, kernels.wide_product(one_hot.T, d_out.flatten(0, -2)), None


class _Norm(torch.autograd.Function):
    """x -> layer(x), and x or a copy of it. The two gradients of x then meet inside the kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, layer: Any, copy: bool) -> tuple[Tensor, Tensor]:
        from palm_flash.fast.kernels.norm import norm

        ctx.save_for_backward(x, gain)
        ctx.set_materialize_grads(False)
        ctx.eps, ctx.rms = layer.eps, type(layer) is RMSNorm
        residual = torch.empty_like(x) if copy else None
        return norm(x, gain, ctx.eps, residual, ctx.rms), x if residual is None else residual

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_normed: Tensor, d_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        from palm_flash.fast.kernels.norm import norm_backward

        x, gain = ctx.saved_tensors
        return *norm_backward(d_normed, d_residual, x, gain, ctx.eps, ctx.rms), None, None


class _Split(torch.autograd.Function):
    """The projection -> q, k and v after QK norm and rotary, and the projection itself, for SwiGLU."""

    @staticmethod
    def forward(
        ctx: Any, proj: Tensor, qk_gain: Tensor | None, rotary: Tensor, config: PaLMConfig, d_peak: Tensor | None
    ) -> tuple[Tensor, ...]:
        from palm_flash.fast.kernels.rotary import split_qkv

        q, k, v, unnormed = split_qkv(proj, rotary, qk_gain, config.heads, config.qk_norm_eps, config.kv_heads)
        ctx.save_for_backward(unnormed, rotary, qk_gain)
        ctx.set_materialize_grads(False)
        ctx.d_peak, ctx.config = d_peak, config
        return q, k, v, proj

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor, d_proj: Any) -> tuple[Tensor | None, ...]:
        from palm_flash.fast.kernels.rotary import split_qkv_backward
        from palm_flash.fast.train.kernels.fp8 import raise_peak

        (unnormed, rotary, qk_gain), width = ctx.saved_tensors, sum(ctx.config.parts[:3])
        if d_proj is None:  # or else SwiGLU's gradient left its q, k and v columns for this to fill
            d_proj = d_q.new_empty(d_q.shape[0] * d_q.shape[1], width)
        d_gain = split_qkv_backward(d_q, d_k, d_v, unnormed, rotary, qk_gain, ctx.config.qk_norm_eps, d_proj)
        if ctx.d_peak is not None:
            raise_peak(ctx.d_peak, d_proj[:, :width])
        return d_proj, d_gain, None, None, None


class _Gate(torch.autograd.Function):
    """For fp8: the projection and attention's output -> the input of the output projection."""

    @staticmethod
    def forward(
        ctx: Any, proj: Tensor, attended: Tensor, width: int, dropout: float, seed: Tensor,
        peak: Tensor | None, d_peak: Tensor | None,
    ) -> Tensor:  # fmt: skip
        from palm_flash.fast.train.kernels.swiglu import swiglu

        ctx.save_for_backward(proj, seed)
        ctx.width, ctx.dropout, ctx.d_peak = width, dropout, d_peak
        return swiglu(proj, attended, width, dropout, seed, peak)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
        from palm_flash.fast.train.kernels.swiglu import swiglu_backward

        proj, seed = ctx.saved_tensors
        gradients = swiglu_backward(d_hidden.contiguous(), proj, ctx.width, ctx.dropout, seed, ctx.d_peak)
        return *gradients, None, None, None, None, None
