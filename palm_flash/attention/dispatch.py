"""`attend`: check the arguments, reduce the case to one that fused kernels take, and run the policy's choice."""

import functools
import operator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.attention import flash_attn
from palm_flash.attention.policy import VARLEN_FROM, Case, Choice, Mask, choose
from palm_flash.attention.reference import reference_attention, visible_keys
from palm_flash.attention.sdpa import sdpa_attention
from palm_flash.attention.varlen import varlen_attention


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    *,
    fixed_shapes: bool = False,
    window: int | None = None,
) -> Tensor:
    """Attention of q (B, H, T, D) over k and v (B, K, S, D), where K divides H. `mask` (B, S) is True at real keys.

    Causal attention lines the last query up with the last key, and a query with no key gives zeros.
    `fixed_shapes` promises that few distinct shapes will come, which allows a kernel that plans for each.
    With a `window`, a causal query reads only that many real keys: its own and those just before it.
    """
    check_shapes(q, k, v, mask)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and under 1, not {dropout}")
    if window is not None and not (causal and window >= 1):
        raise ValueError(f"a window needs causal attention and at least 1 key, not causal={causal} and {window}")
    dtype = common_dtype(q, k, v)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if mask is not None:  # whatever a padded position holds, NaN included, has no effect
        mask = mask.to(k.device)  # blocks may be spread over several devices
        k, v = k.where(mask[:, None, :, None], 0), v.where(mask[:, None, :, None], 0)
    T, S = q.shape[2], k.shape[2]
    if backend == "reference" or q.numel() == 0 or S == 0:
        return reference_attention(q, k, v, causal, mask, dropout, window)
    options = mask, dropout, backend, fixed_shapes, window
    if T == 1 and window is None:  # it sees every key, so a group's heads can be queries that read the keys once
        return _fused(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, False, *options).reshape(q.shape)
    if causal and T > S:  # the first queries come before every key
        return F.pad(_fused(q[:, :, T - S :], k, v, True, *options), (0, 0, T - S, 0))
    return _fused(q, k, v, causal, *options)


def check_shapes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    alike = q.ndim == k.ndim == 4 and k.shape == v.shape and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
    if not alike or k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (q, k, v))
        raise ValueError(f"attention takes q (B, H, T, D) and k, v (B, K, S, D) where K divides H, not shapes {shapes}")
    if mask is not None and (mask.dtype != torch.bool or mask.shape != (k.shape[0], k.shape[2])):
        expected = (k.shape[0], k.shape[2])
        raise ValueError(f"mask must be bool with shape (B, S) = {expected}, not {mask.dtype} {tuple(mask.shape)}")


def common_dtype(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """Autocast's dtype when it is on, else one that loses nothing of q, k or v."""
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    return dtype


def fold_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add a channel whose product is 0 at real keys and -2^30 at padding: a key mask for kernels that take none."""
    large = 2.0**15  # fits fp16, and kernels multiply in fp32
    penalty = (~mask[:, None, :, None]).to(k.dtype).expand_as(k[..., :1]) * -large
    return F.pad(q, (0, 1), value=large), torch.cat((k, penalty), dim=-1), F.pad(v, (0, 1))


@functools.cache
def plan(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    mask: Mask = "none",
    dropout: bool = False,
    fixed_shapes: bool = False,
    large: bool = True,
    backend: str = "auto",
    odd_dropout: bool = False,
    odd_length: bool = False,
) -> Choice:
    """The policy's choice for tensors on `device`, with this machine's facts filled in."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    facts = (dtype, head_size, mask, dropout, fixed_shapes, large, flash_attn.installed(), odd_dropout, odd_length)
    build = _gpu_build() if device.type == "cuda" else {}
    return choose(Case(str(torch.__version__), device.type, capability, *facts, **build), backend)


def is_odd_rate(dropout: float) -> bool:
    return int(dropout * 16) != dropout * 16


def cudnn_version() -> int:
    """As 91900 for 9.19.0, or 0 without one that works."""
    with suppress(RuntimeError):  # PyTorch raises for a library that does not suit it or one of the GPUs
        return 0 if torch.version.hip else torch.backends.cudnn.version() or 0
    return 0


def _gpu_build() -> dict[str, Any]:
    flash_built = torch.backends.cuda.is_flash_attention_available()
    return {"flash_built": flash_built, "cudnn_version": cudnn_version(), "rocm": bool(torch.version.hip)}


def _kernels(*case: object) -> tuple[str, ...]:
    return plan(*case).kernels  # type: ignore[arg-type]


# What `torch.compiler.assume_constant_result` does, without importing the compiler: it asks once and does not trace.
_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fused(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, dropout: float, backend: str, fixed: bool,
    window: int | None,
) -> Tensor:  # fmt: skip
    T, S, D = q.shape[2], k.shape[2], q.shape[3]
    kind: Mask = "pairs" if window or (causal and T < S) else "none" if mask is None else "folded" if causal else "keys"
    sees_a_key = None
    if mask is not None:
        # Kernels disagree on a query with no key. Such a query reads padding here, and is zeroed at the end.
        sees_a_key = (mask.cumsum(1)[:, S - T :] > 0 if causal else mask.any(1, keepdim=True))[:, None, :, None]
        if kind == "folded":
            q, k, v = fold_mask(q, k, v, mask)
            q, mask = q.where(sees_a_key, 0), None
        elif kind == "keys":
            mask = mask | ~sees_a_key[:, 0, 0]
    if q.is_cuda and q.shape[3] % 8:  # GPU kernels load 8 channels at a time
        q, k, v = (F.pad(t, (0, -t.shape[3] % 8)) for t in (q, k, v))
    q, k, v = (t if t.stride(3) == 1 else t.contiguous() for t in (q, k, v))

    # Under torch.compile these numbers may be symbols. A branch or an index turns each into a plain value.
    planned = fixed or backend == "cudnn"  # only cuDNN minds the rate and length, and asking fixes them in a graph
    tests = kind != "keys" or q.numel() * S >= VARLEN_FROM, dropout > 0
    oddities = planned and is_odd_rate(dropout), planned and T % 128 + S % 128 > 0
    large, drops, *odd = (True if test else False for test in (*tests, *oddities))  # noqa: SIM210
    kernels = _kernels(q.device, q.dtype, operator.index(q.shape[3]), kind, drops, fixed, large, backend, *odd)
    if kernels[0] == "varlen":
        assert mask is not None
        out = varlen_attention(q, k, v, mask, D**-0.5)
    elif kernels[0] == "flash_attn":
        out = flash_attn.flash_attn_attention(q, k, v, causal, mask, dropout, D**-0.5)
    elif kind == "pairs":
        visible = visible_keys(q, k, causal, mask, window)
        visible = visible if sees_a_key is None else visible | ~sees_a_key
        out = sdpa_attention(q, k, v, False, visible, dropout, D**-0.5, kernels)
    else:
        out = sdpa_attention(q, k, v, causal, None if mask is None else mask[:, None, None], dropout, D**-0.5, kernels)
    out = out[..., :D] if out.shape[3] > D else out
    return out if sees_a_key is None else out.where(sees_a_key, 0)
