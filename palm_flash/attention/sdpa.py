"""PyTorch's fused attention kernels (Dao 2023, "FlashAttention-2"), which never store the T x S scores."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from palm_flash.attention.reference import for_each_query

KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def sdpa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    visible: Tensor | None,
    dropout: float,
    scale: float,
    kernels: tuple[str, ...],
) -> Tensor:
    assert not (causal and visible is not None), "several kernels refuse is_causal together with a mask"
    # Only these two read a shared head natively. For the rest, enable_gqa silently selects the quadratic kernel.
    shared = q.is_cuda and kernels[0] in ("cudnn", "flash")
    if not shared:
        k, v = for_each_query(q, k, v)
    with sdpa_kernel([KERNELS[kernel] for kernel in kernels], set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, visible, dropout, causal, scale=scale, enable_gqa=shared)
