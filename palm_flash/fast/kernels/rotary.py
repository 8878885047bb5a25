"""From a block's projection to q, k and v: split, QK norm and rotary. Stands for `qk_norm` and `rotate` in `layers`.

The projection's first (H + 2K) x D columns are H + 2K heads: the queries, the keys and the values. A program takes one
head of a few tokens, as the two halves that rotary pairs up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.kernels import cdiv

ROWS = 32


@triton.jit
def turn_factors(
    table: tl.tensor, inside: tl.tensor, is_key: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Cosine and sine at these places of a rotary table, times the xpos scale for a query and over it for a key."""
    scale = tl.load(table + D, inside, 1.0)
    scale = tl.where(is_key, 1 / scale, scale)
    return tl.load(table, inside, 0.0) * scale, tl.load(table + D // 2, inside, 0.0) * scale


@triton.jit(do_not_specialize=["N", "T"])
def _forward(
    proj: tl.tensor, table: tl.tensor, gain: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    unnormed: tl.tensor, N: int, T: int, WIDTH: tl.constexpr,
    H: tl.constexpr, K: tl.constexpr, D: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0) % (H + 2 * K)
    tokens = tl.program_id(0) // (H + 2 * K) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, half, inside = tokens.to(tl.int64), tl.arange(0, D // 2)[None, :], tokens < N
    source = proj + rows * WIDTH + head * D + half
    a, b = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + D // 2, inside, 0.0).to(tl.float32)
    if head < H + K:
        if NORM:
            tl.store(unnormed + (rows * (H + K) + head) * D + half, a, inside)
            tl.store(unnormed + (rows * (H + K) + head) * D + D // 2 + half, b, inside)
            factor = tl.rsqrt(tl.sum(a * a + b * b, 1) / D + EPS)[:, None]
            a *= factor * tl.load(gain + head // H * D + half)
            b *= factor * tl.load(gain + head // H * D + D // 2 + half)
        cos, sin = turn_factors(table + tokens % T * (3 * D // 2) + half, inside, head >= H, D)
        a, b = a * cos - b * sin, b * cos + a * sin
    if head < H:
        tl.store(q + (rows * H + head) * D + half, a, inside)
        tl.store(q + (rows * H + head) * D + D // 2 + half, b, inside)
    elif head < H + K:
        tl.store(k + (rows * K + head - H) * D + half, a, inside)
        tl.store(k + (rows * K + head - H) * D + D // 2 + half, b, inside)
    else:
        tl.store(v + (rows * K + head - H - K) * D + half, a, inside)
        tl.store(v + (rows * K + head - H - K) * D + D // 2 + half, b, inside)


@triton.jit(do_not_specialize=["N", "T"])
def _backward(
    d_q: tl.tensor, d_k: tl.tensor, d_v: tl.tensor, unnormed: tl.tensor, table: tl.tensor, gain: tl.tensor,
    d_proj: tl.tensor, d_gains: tl.tensor, N: int, T: int, WIDTH: tl.constexpr,
    H: tl.constexpr, K: tl.constexpr, D: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0) % (H + 2 * K)
    tokens = tl.program_id(0) // (H + 2 * K) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, half, inside = tokens.to(tl.int64), tl.arange(0, D // 2)[None, :], tokens < N
    if head < H:
        da = tl.load(d_q + (rows * H + head) * D + half, inside, 0.0).to(tl.float32)
        db = tl.load(d_q + (rows * H + head) * D + D // 2 + half, inside, 0.0).to(tl.float32)
    elif head < H + K:
        da = tl.load(d_k + (rows * K + head - H) * D + half, inside, 0.0).to(tl.float32)
        db = tl.load(d_k + (rows * K + head - H) * D + D // 2 + half, inside, 0.0).to(tl.float32)
    else:
        da = tl.load(d_v + (rows * K + head - H - K) * D + half, inside, 0.0).to(tl.float32)
        db = tl.load(d_v + (rows * K + head - H - K) * D + D // 2 + half, inside, 0.0).to(tl.float32)
    at = rows * WIDTH + head * D + half
    if head < H + K:
        cos, sin = turn_factors(table + tokens % T * (3 * D // 2) + half, inside, head >= H, D)
        da, db = da * cos + db * sin, db * cos - da * sin
        if NORM:
            source = unnormed + (rows * (H + K) + head) * D + half
            a, b = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + D // 2, inside, 0.0).to(tl.float32)
            factor = tl.rsqrt(tl.sum(a * a + b * b, 1) / D + EPS)[:, None]
            a, b = a * factor, b * factor
            tl.store(d_gains + tl.program_id(0) * D + half, tl.sum(da * a, 0)[None, :])
            tl.store(d_gains + tl.program_id(0) * D + D // 2 + half, tl.sum(db * b, 0)[None, :])
            da *= tl.load(gain + head // H * D + half)
            db *= tl.load(gain + head // H * D + D // 2 + half)
            along = tl.sum(da * a + db * b, 1)[:, None] / D
            da, db = factor * (da - a * along), factor * (db - b * along)
    tl.store(d_proj + at, da, inside)
    tl.store(d_proj + at + D // 2, db, inside)


def split_qkv(proj: Tensor, table: Tensor, gain: Tensor | None, H: int, eps: float, K: int = 1) -> tuple[Tensor, ...]:
    """q (B, T, H, D), k and v (B, T, K, D) from a projection (B x T, width) and a rotary table (T, 3, D/2).

    The fourth result holds q and k as they were before QK norm, for its backward pass.
    """
    (N, width), T, D = proj.shape, len(table), 2 * table.shape[2]
    q, k, v, unnormed = (proj.new_empty(N // T, T, heads, D) for heads in (H, K, K, 0 if gain is None else H + K))
    _forward[(cdiv(N, ROWS) * (H + 2 * K),)](
        proj, table, table if gain is None else gain, q, k, v, unnormed, N, T,
        width, H, K, D, eps, gain is not None, ROWS,
    )  # fmt: skip
    return q, k, v, unnormed


def split_qkv_backward(
    d_q: Tensor,
    d_k: Tensor,
    d_v: Tensor,
    unnormed: Tensor,
    table: Tensor,
    gain: Tensor | None,
    eps: float,
    d_proj: Tensor,
) -> Tensor | None:
    """Write the gradient into the first columns of `d_proj`, and return the gain's."""
    (N, width), (_, T, H, D), K = d_proj.shape, d_q.shape, d_k.shape[2]
    d_gains = d_proj.new_empty((cdiv(N, ROWS), H + 2 * K, D), dtype=torch.float32)
    _backward[(len(d_gains) * (H + 2 * K),)](
        d_q.contiguous(), d_k.contiguous(), d_v.contiguous(), unnormed, table, table if gain is None else gain,
        d_proj, d_gains, N, T, width, H, K, D, eps, gain is not None, ROWS,
    )  # fmt: skip
    if gain is None:
        return None
    by_head = d_gains.sum(dim=0)
    return torch.stack((by_head[:H].sum(dim=0), by_head[H] if K == 1 else by_head[H : H + K].sum(dim=0)))
