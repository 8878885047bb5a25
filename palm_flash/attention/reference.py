"""Attention as plain arithmetic: what `flash_attn=False` runs, and what every kernel is tested against.

All H query heads read one key/value head (Shazeer 2019, "Fast Transformer Decoding").
"""

import torch
import torch.nn.functional as F
from torch import Tensor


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
    wide = torch.promote_types(q.dtype, torch.float32)  # fp16 scores overflow
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(wide) @ k.to(wide).mT * q.shape[-1] ** -0.5
        # A finite fill keeps a row with no key free of NaN, and the product then zeroes it.
        weights = scores.masked_fill(~visible, torch.finfo(wide).min).softmax(dim=-1) * visible
        return (F.dropout(weights, dropout) @ v.to(wide)).to(q.dtype)
