"""A matrix times a few vectors, with the norm before it or the residual after it. Stands for those plain layers.

At batch 1 a decode step does little but read every weight once. So each program asks for its weights before
anything else, even before the kernel ahead of it has ended, and for the next ones before it uses those.
An int8 matrix is read as it is, and each row's scale is applied to its sum.
"""

import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.decode.kernels import overlap
from palm_flash.fast.decode.kernels.overlap import admit_next, wait
from palm_flash.fast.kernels.int8 import as_float
from palm_flash.fast.kernels.norm import standardize


@triton.jit
def _gemv(
    x: tl.tensor, gain: tl.tensor, weight: tl.tensor, scale: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, RMS: tl.constexpr, INT8: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    admit_next(OVERLAP and not NORM)
    rows, inner = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    weight += tl.minimum(rows, N - 1).to(tl.int64)[:, None] * K + inner
    tile = tl.load(weight, inner < K, 0, eviction_policy="evict_first")
    factor = tl.load(scale + rows, rows < N).to(tl.float32) if INT8 else 1.0
    if NORM:
        g = tl.load(gain + inner, inner < K, 0.0).to(tl.float32)
        wait(OVERLAP)
        admit_next(OVERLAP)  # not sooner: attention reads the cache's length, and a gated product x, without waiting
        unit, _ = standardize(tl.load(x + inner, inner < K, 0.0).to(tl.float32), inner < K, K, EPS, RMS)
        total = factor * tl.sum(as_float(tile, INT8) * (unit * g), 1)
    else:
        ahead = tl.load(weight + DEPTH, DEPTH + inner < K, 0, eviction_policy="evict_first")
        wait(OVERLAP)
        residual = tl.load(out + rows, rows < N).to(tl.float32)
        products = tl.zeros((ROWS, DEPTH), tl.float32)
        for start in tl.static_range(0, K, DEPTH):
            products += as_float(tile, INT8) * tl.load(x + start + inner, start + inner < K, 0.0).to(tl.float32)
            tile = ahead
            if start + 2 * DEPTH < K:
                later = start + 2 * DEPTH
                ahead = tl.load(weight + later, later + inner < K, 0, eviction_policy="evict_first")
        total = residual + factor * tl.sum(products, 1)
    tl.store(out + rows, total, rows < N)


@triton.jit
def _gated_gemv(
    x: tl.tensor, gain: tl.tensor, weight: tl.tensor, scale: tl.tensor, out: tl.tensor,
    F: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, RMS: tl.constexpr, INT8: tl.constexpr, WAITS: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    admit_next(OVERLAP)
    each, inner = tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    rows = tl.minimum(tl.program_id(0) * (ROWS // 2) + each // 2, F - 1) + each % 2 * F  # a value, its gate, a value...
    tile = tl.load(weight + rows.to(tl.int64)[:, None] * K + inner, inner < K, 0, eviction_policy="evict_first")
    factor = tl.load(scale + rows).to(tl.float32) if INT8 else 1.0
    g = tl.load(gain + inner, inner < K, 0.0).to(tl.float32)
    wait(OVERLAP and WAITS)
    unit, _ = standardize(tl.load(x + inner, inner < K, 0.0).to(tl.float32), inner < K, K, EPS, RMS)
    total = factor * tl.sum(as_float(tile, INT8) * (unit * g), 1)
    value, gate = tl.split(tl.reshape(total, (ROWS // 2, 2)))
    columns = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    tl.store(out + columns, value * gate * tl.sigmoid(gate), columns < F)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # so that whatever waits for this kernel has waited for attention
        wait(OVERLAP)


def tile(K: int, itemsize: int, kind: str) -> tuple[int, int, int]:
    """The rows and columns that a program holds at a time, and its warps."""
    depth = triton.next_power_of_2(K)
    if kind == "onto" and K > 4096:
        return (8, 2048, 8) if itemsize == 2 else (4, 2048, 2) if itemsize == 1 else (4, 2048, 4)
    if kind == "onto":
        return (4, depth, max(depth // 256, 4)) if K <= 2048 else (2, 2048, 4)
    if kind == "gated" and depth <= 1024:  # one warp needs no shared memory for its sums
        return min(4096 // depth, 8), depth, 1
    if depth <= 512:
        return 8, depth, 4
    if kind == "gated" and itemsize == 2:
        return 2, depth, min(max(depth // 1024, 1), 16)
    rows = max(16384 // itemsize // depth, 2)
    return rows, depth, min(max(4, rows * depth * itemsize // 4096), 16)


def _launch(
    x: Tensor, gain: Tensor | None, weight: Tensor, scale: Tensor | None, out: Tensor, eps: float, rms: bool
) -> None:
    (N, K), norm, int8 = weight.shape, gain is not None, scale is not None
    rows, depth, warps = tile(K, weight.itemsize, "normed" if norm else "onto")
    _gemv[(triton.cdiv(N, rows),)](
        x, gain if norm else x, weight, scale if int8 else x, out, N, K, eps, norm, rms, int8, rows, depth,
        num_warps=warps, **overlap.options(x.device),
    )  # fmt: skip


def project_normed(
    x: Tensor, gain: Tensor, weight: Tensor, out: Tensor, eps: float, scale: Tensor | None = None, rms: bool = False
) -> None:
    """out = weight @ norm(x)."""
    _launch(x, gain, weight, scale, out, eps, rms)


def project_gated(
    x: Tensor, gain: Tensor, weight: Tensor, out: Tensor, eps: float, scale: Tensor | None, rms: bool, waits: bool
) -> None:
    """out = SwiGLU of weight @ norm(x).

    Unless it `waits`, x was final before the kernel ahead began, and all weights stream in while that, attention, runs.
    """
    (F, K), int8 = (len(weight) // 2, weight.shape[1]), scale is not None
    rows, depth, warps = tile(K, weight.itemsize, "gated")
    _gated_gemv[(triton.cdiv(2 * F, rows),)](
        x, gain, weight, scale if int8 else x, out, F, K, eps, rms, int8, waits, rows, depth,
        num_warps=warps, **overlap.options(x.device),
    )  # fmt: skip


def project_onto(x: Tensor, weight: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
    """out += weight @ x."""
    _launch(x, None, weight, scale, out, 0.0, False)
