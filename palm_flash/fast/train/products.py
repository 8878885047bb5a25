"""The fused block's two matrix products, with their gradients. Each may carry LoRA, and SwiGLU lies between them.

Each gets its weight twice: the `master`, which takes the gradient, and its values in the dtype of the pass. An fp32
master gets its gradient in fp32, with no cast. That product needs nothing that follows, so it can run on a branch.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from palm_flash.fast import kernels
from palm_flash.fast.graphs import Branch


@dataclass
class Pass:
    """What the two products of one stage of a block share."""

    width: int  # of the feed-forward; 0 in a serial block's attention, which has no `proj` by the second product
    dropout: float
    seed: Tensor
    branch: Branch
    gates_inside: bool  # SwiGLU runs inside the first product, and its gradient inside that of the second


class ProjectIn(torch.autograd.Function):
    """x -> [q k v | value | gate], or with `gates_inside` [q k v | gated | gate]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, master: Tensor, weight: Tensor, A: Tensor | None, B: Tensor | None, shared: Pass
    ) -> Tensor:
        if shared.gates_inside:
            from palm_flash.fast.train.kernels.gated import project_and_gate

            proj, qkv = x.new_empty(len(x), len(weight)), len(weight) - 2 * shared.width
            if qkv:
                torch.mm(x, weight[:qkv].T, out=proj[:, :qkv])
            # Attention goes on meanwhile, and `ProjectOut` joins.
            shared.branch.fork(partial(project_and_gate, x, weight[qkv:], proj[:, qkv:], shared.dropout, shared.seed))
        else:
            proj = x @ weight.T
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, weight, *_add_lora(proj, x, A, B))
        ctx.shared, ctx.is_wider = shared, master.dtype != x.dtype
        return proj

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_proj: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *lora = ctx.saved_tensors
        d_x = d_proj @ weight
        d_weight = _weight_gradient(ctx, d_proj, x) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, None, *_lora_gradients(d_proj, d_x, x, *lora), None


class ProjectOut(torch.autograd.Function):
    """The projection and attention's output -> the block's output, added in place to `total` if given."""

    @staticmethod
    def forward(
        ctx: Any, total: Tensor | None, proj: Any, attended: Tensor, master: Tensor, weight: Tensor,
        A: Tensor | None, B: Tensor | None, shared: Pass,
    ) -> Tensor:  # fmt: skip
        from palm_flash.fast.train.kernels.swiglu import swiglu

        hidden = attended
        if shared.width:
            hidden = swiglu(proj, attended, shared.width, shared.dropout, shared.seed, is_gated=shared.gates_inside)
        shared.branch.join()
        if total is None:
            total = hidden @ weight.T
        else:
            ctx.mark_dirty(total.addmm_(hidden, weight.T))
        ctx.save_for_backward(proj if shared.width else attended, weight, *_add_lora(total, attended, A, B))
        ctx.shared, ctx.is_wider = shared, master.dtype != hidden.dtype
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        from palm_flash.fast.train.kernels.swiglu import swiglu_backward

        (proj, weight, *lora), shared, d_out = ctx.saved_tensors, ctx.shared, d_out.contiguous()
        F = shared.width
        hidden, HD = proj[:, -F - weight.shape[1] : -F] if F else proj, weight.shape[1] - F
        if not F:
            d_proj, d_attended = None, d_out @ weight
        elif shared.gates_inside:
            from palm_flash.fast.train.kernels.gated import project_and_gate_backward

            d_proj = torch.empty_like(proj)  # the q, k and v columns are left for attention's gradient
            halves = proj[:, -2 * F :], d_proj[:, -2 * F :]
            project_and_gate_backward(d_out, weight[:, HD:], *halves, shared.dropout, shared.seed)
            d_attended = d_out @ weight[:, :HD]
        else:
            d_proj, d_attended = swiglu_backward(d_out @ weight, proj, F, shared.dropout, shared.seed)
        d_weight = _weight_gradient(ctx, d_out, hidden) if ctx.needs_input_grad[3] else None
        d_lora = _lora_gradients(d_out, d_attended, hidden[:, :HD], *lora)
        return d_out if ctx.needs_input_grad[0] else None, d_proj, d_attended, d_weight, None, *d_lora, None


def _weight_gradient(ctx: Any, d_out: Tensor, x: Tensor) -> Tensor:
    return ctx.shared.branch.fork(partial(kernels.wide_product if ctx.is_wider else torch.mm, d_out.T, x))


def _add_lora(out: Tensor, x: Tensor, A: Tensor | None, B: Tensor | None) -> tuple[Tensor, ...]:
    """Add x @ A @ B to the first columns of `out`, and return what the gradients need."""
    if A is None or B is None:
        return ()
    A, B = A.to(x.dtype), B.to(x.dtype)
    low = x @ A
    out[:, : B.shape[1]].addmm_(low, B)
    return A, B, low


def _lora_gradients(d_out: Tensor, d_x: Tensor, x: Tensor | None, *saved: Tensor) -> tuple[Tensor | None, ...]:
    """Those of A and B, if x was kept for them. LoRA's part of the gradient of x is added to `d_x`."""
    if not saved:
        return None, None
    A, B, low = saved
    d_out = d_out[:, : B.shape[1]]
    d_low = d_out @ B.T
    d_x.addmm_(d_low, A.T)
    return (None, None) if x is None else (kernels.wide_product(x.T, d_low), kernels.wide_product(low.T, d_out))
