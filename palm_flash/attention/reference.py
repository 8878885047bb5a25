"""Attention as plain arithmetic: what `flash_attn=False` runs, and what every kernel is tested against.

All H query heads read one key/value head (Shazeer 2019, "Fast Transformer Decoding"), or each of K such
heads serves H / K of them in a row (Ainslie et al. 2023, "GQA").
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def for_each_query(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """k and v (B, K, S, D) as (B, H, S, D). That copies nothing if K is 1 or H."""
    H, K = q.shape[1], k.shape[1]
    if K in (1, H):
        return k.expand(-1, H, -1, -1), v.expand(-1, H, -1, -1)
    return k.repeat_interleave(H // K, dim=1), v.repeat_interleave(H // K, dim=1)


def visible_keys(q: Tensor, k: Tensor, causal: bool, mask: Tensor | None, window: int | None = None) -> Tensor:
    """Which keys each query may read, broadcastable to (B, 1, T, S). The last query lines up with the last key."""
    T, S = q.shape[2], k.shape[2]
    visible = torch.ones(1, 1, T if causal else 1, S, dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril(S - T)
    if window is not None:  # padding takes up none of it
        places = torch.arange(S, device=q.device)[None] if mask is None else mask.cumsum(dim=1)
        latest = F.pad(places, (T - S, 0))  # each query's own key
        visible = visible & (latest[:, None, :, None] - places[:, None, None, :] < window)
    return visible if mask is None else visible & mask[:, None, None, :]


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, dropout: float, window: int | None = None
) -> Tensor:
    visible = visible_keys(q, k, causal, mask, window)
    k, v = for_each_query(q, k, v)
    wide = torch.promote_types(q.dtype, torch.float32)  # fp16 scores overflow
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(wide) @ k.to(wide).mT * q.shape[-1] ** -0.5
        # A finite fill keeps a row with no key free of NaN, and the product then zeroes it.
        weights = scores.masked_fill(~visible, torch.finfo(wide).min).softmax(dim=-1) * visible
        return (F.dropout(weights, dropout) @ v.to(wide)).to(q.dtype)
