"""Skipping padded keys: pack the real ones end to end, and tell the kernel where each row's keys start.

With few key/value heads the keys are small, so packing them is cheap. The queries stay where they are.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from packaging.version import Version
from torch import Tensor

# PyTorch 2.11 accepts a shared head unasked and lacks this argument.
_SHARED_HEAD = {"enable_gqa": True} if Version(torch.__version__).release >= (2, 12) else {}


def on_packed_keys(kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Call a kernel of the form `(q, k, v, query starts, key starts, longest T, longest S)`."""
    (B, _, T, _), S = q.shape, k.shape[2]
    # Padding is sorted to the end and not cut off, so that no size has to travel to the host.
    order = (~mask).flatten().argsort(stable=True)
    real = mask.flatten()[order, None, None]
    # The kernel leaves the gradient of those last rows unwritten, and `where` discards it.
    k, v = (rearrange(t, "b k s d -> (b s) k d").index_select(0, order).where(real, 0) for t in (k, v))
    key_starts = F.pad(mask.sum(dim=1).cumsum(0), (1, 0)).int()
    query_starts = torch.arange(B + 1, device=q.device, dtype=torch.int32) * T
    out = kernel(rearrange(q, "b h t d -> (b t) h d"), k, v, query_starts, key_starts, T, S)
    return rearrange(out, "(b t) h d -> b h t d", b=B)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    return on_packed_keys(lambda *args: varlen_attn(*args, scale=scale, **_SHARED_HEAD), q, k, v, mask)  # type: ignore
