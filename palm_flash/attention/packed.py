"""Causal attention over texts that stand end to end in one row. Each reads itself alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.attention.dispatch import plan
from palm_flash.attention.reference import for_each_query


def has_packed_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return device.type == "cuda" and head_size % 8 == 0 and "flash" in plan(device, dtype, head_size).kernels


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, dropout: float,
    keys: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """q is (1, H, N, D), k and v are (1, K, N, D), and text i has the tokens from starts[i] to starts[i + 1].

    A text may also read keys from before its start. `keys` then holds the slots of every text's keys in turn, which
    of those are real, and where each text's begin. A text's last query lines up with its last key.
    """
    key_starts = starts
    if keys is not None:  # the kernel leaves the gradient of unused keys unwritten, and `where` discards it
        slots, real, key_starts = keys
        k, v = torch.cat((k, v)).index_select(2, slots).where(real, 0).split(1)
    if has_packed_kernel(q.device, q.dtype, q.shape[3]):
        q, k, v = (t.squeeze(0).transpose(0, 1) for t in (q, k, v))
        kernel = torch.ops.aten._flash_attention_forward  # its public form needs PyTorch 2.11, and has no dropout
        return kernel(q, k, v, starts, key_starts, longest, longest, dropout, True, False)[0].transpose(0, 1)[None]
    (text, to_end), (key_text, key_to_end) = _places(starts, q.shape[2]), _places(key_starts, k.shape[2])
    visible = (text[:, None] == key_text) & (to_end[:, None] <= key_to_end)
    return F.scaled_dot_product_attention(q, *for_each_query(q, k, v), visible, dropout)


def _places(starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each slot's text, and its distance from that text's end."""
    slots = torch.arange(count, device=starts.device, dtype=starts.dtype)
    text = torch.searchsorted(starts, slots, right=True)
    return text, starts[text.clamp(max=len(starts) - 1)] - slots
