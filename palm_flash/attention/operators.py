"""PyTorch's private attention operators, all in this one file.

`scaled_dot_product_attention` hides each query's log-sum-exp, and a ring needs it twice: to weigh one block of keys
against another, and to give the backward kernel of a block the softmax of the whole sequence. The operators beneath
return it. They check little, and give wrong numbers for strides they do not expect.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from palm_flash.attention.reference import for_each_query

aten = torch.ops.aten
KERNELS = ("cudnn", "flash", "efficient")


class Receipt(NamedTuple):
    """What a backward operator wants back from its forward operator, in a form that varies with PyTorch's version."""

    lse_shape: torch.Size  # cuDNN may add an axis, and the efficient kernel pads the queries
    rng: tuple[Tensor, ...]


def forward(kernel: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor, Receipt]:
    """Attention of q (B, H, T, D) over k, v (B, K, S, D), and its log-sum-exp (B, H, T). Neither has a gradient."""
    q, k, v = _operands(kernel, q, k, v)
    if not q.is_cuda:
        out, lse, *rng = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
    elif kernel == "efficient":
        out, lse, *rng = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    else:
        if kernel == "cudnn":
            results = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
        else:
            results = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
        out, lse, rng = results[0], results[1], results[6:8]
    return out, lse.flatten(2)[:, :, : q.shape[2]], Receipt(lse.shape, tuple(rng))


def backward(
    kernel: str,
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    receipt: Receipt,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """These keys' part of the gradient of q, and the gradients of k and v. `out` and `lse` may cover more keys."""
    T, (_, K, S, _), rng = q.shape[2], k.shape, receipt.rng
    d_out, out, (q, k, v) = packed(d_out), packed(out), _operands(kernel, q, k, v)
    stats = lse.new_full(receipt.lse_shape, torch.inf)
    stats.flatten(2)[:, :, :T] = lse
    if not q.is_cuda:
        operator = aten._scaled_dot_product_flash_attention_for_cpu_backward
        d_q, d_k, d_v = operator(d_out, q, k, v, out, stats, 0.0, causal, scale=scale)
    elif kernel == "efficient":
        operator, wanted = aten._scaled_dot_product_efficient_attention_backward, [True, True, True, False]
        d_q, d_k, d_v, _ = operator(d_out, q, k, v, None, out, stats, *rng, 0.0, wanted, causal, scale=scale)
    elif kernel == "cudnn":
        operator = aten._scaled_dot_product_cudnn_attention_backward
        d_q, d_k, d_v = operator(d_out, q, k, v, out, stats, *rng, None, None, None, T, S, 0.0, causal, scale=scale)
    else:
        operator = aten._scaled_dot_product_flash_attention_backward
        d_q, d_k, d_v = operator(d_out, q, k, v, out, stats, None, None, T, S, 0.0, causal, *rng, scale=scale)
    if d_k.shape[1] > K:
        d_k, d_v = (t.unflatten(1, (K, -1)).sum(dim=2, dtype=lse.dtype) for t in (d_k, d_v))
    return d_q, d_k, d_v


def packed(x: Tensor) -> Tensor:
    """x (B, H, T, D), stored densely as (B, T, H, D), with a copy only if it is not.

    Every operator takes this layout. cuDNN needs one fixed layout: it finds a cached plan by the strides of q, k
    and v, and assumes those of the rest.
    """
    rows = x.transpose(1, 2)
    return rows.contiguous().view(-1).view(rows.shape).transpose(1, 2)  # the views reset the strides of axes of size 1


def _operands(kernel: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = packed(q), packed(k), packed(v)
    if q.is_cuda and kernel != "efficient":  # these read a shared head natively
        return q, k, v
    return q, *for_each_query(q, k, v)
