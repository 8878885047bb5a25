"""A matrix times one vector, with the norm before it or the residual after it. Twins: `LayerNorm` and `nn.Linear`.

At batch 1 a decode step does little but read every weight once. So each program asks for its weights before
anything else, and for the next ones before it uses those.
"""

import triton
import triton.language as tl
from torch import Tensor

from palm_flash.kernels.norm import standardize

TILE = 8192  # weights that a program holds at a time


@triton.jit
def _gemv(
    x: tl.tensor, gain: tl.tensor, weight: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    EPS: tl.constexpr, NORM: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, inner = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    weight += tl.minimum(rows, N - 1).to(tl.int64)[:, None] * K + inner
    tile = tl.load(weight, inner < K, 0.0, eviction_policy="evict_first")
    if NORM:
        g = tl.load(gain + inner, inner < K, 0.0).to(tl.float32)
        unit, _ = standardize(tl.load(x + inner, inner < K, 0.0).to(tl.float32), inner < K, K, EPS)
        total = tl.sum(tile.to(tl.float32) * (unit * g), 1)
    else:
        residual = tl.load(out + rows, rows < N).to(tl.float32)
        products = tl.zeros((ROWS, DEPTH), tl.float32)
        for start in range(0, K, DEPTH):
            ahead = tl.load(weight + start + DEPTH, start + DEPTH + inner < K, 0.0, eviction_policy="evict_first")
            products += tile.to(tl.float32) * tl.load(x + start + inner, start + inner < K, 0.0).to(tl.float32)
            tile = ahead
        total = residual + tl.sum(products, 1)
    tl.store(out + rows, total, rows < N)


def _launch(
    x: Tensor, gain: Tensor, weight: Tensor, out: Tensor, eps: float, norm: bool, rows: int, depth: int
) -> None:
    N, K = weight.shape
    warps = min(max(4, rows * depth // 2048), 16)
    _gemv[(triton.cdiv(N, rows),)](x, gain, weight, out, N, K, eps, norm, rows, depth, num_warps=warps)


def project_normed(x: Tensor, gain: Tensor, weight: Tensor, out: Tensor, eps: float) -> None:
    """out = weight @ LayerNorm(x)."""
    depth = triton.next_power_of_2(weight.shape[1])
    _launch(x, gain, weight, out, eps, True, max(TILE // depth, 1), depth)


def project_onto(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """out += weight @ x."""
    _launch(x, x, weight, out, 0.0, False, 2, min(TILE // 2, triton.next_power_of_2(weight.shape[1])))
