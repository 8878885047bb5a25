"""The optional `flash-attn` package, version 2, as a back end."""

import functools
import importlib.util

from torch import Tensor

from palm_flash.attention.varlen import on_packed_keys
from palm_flash.extras import require


@functools.cache
def installed() -> bool:
    # Version 4 also provides `flash_attn`, without these kernels.
    return all(importlib.util.find_spec(name) for name in ("flash_attn", "flash_attn_2_cuda"))


def flash_attn_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, dropout: float, scale: float
) -> Tensor:
    package = require("flash_attn", "attn_backend='flash_attn'")
    options = {"dropout_p": dropout, "softmax_scale": scale, "causal": causal}
    if mask is not None:
        return on_packed_keys(functools.partial(package.flash_attn_varlen_func, **options), q, k, v, mask)
    return package.flash_attn_func(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
