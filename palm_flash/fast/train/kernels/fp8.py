"""A matrix in fp8 with one scale, in both layouts from one read. Stands for the casts of torchao's `Float8Linear`.

An fp8 product wants the summed dimension of each operand contiguous. Each of a layer's three matrices (input, weight,
gradient) enters two of its three products, once summed over its columns and once over its rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

PEAK_TILE, PEAK_PROGRAMS = (16, 512), 1024
CAST_TILE = (64, 128)


class Quantized(NamedTuple):
    matrix: Tensor  # (N, C): x times the scale
    transposed: Tensor  # (C, N), padded with zeros to a multiple of 16, as the product demands
    scale: Tensor  # takes the largest magnitude in x to the largest of the fp8 type


@triton.jit
def _tile(index: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    across: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    rows = index // across * ROWS + tl.arange(0, ROWS)[:, None]
    return rows.to(tl.int64), (index % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)


@triton.jit(do_not_specialize=["N", "tiles"])
def _peak(
    x: tl.tensor, peak: tl.tensor, N: int, tiles: int,
    C: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        rows, columns = _tile(index, C, ROWS, COLUMNS)
        values = tl.load(x + rows * STRIDE + columns, (rows < N) & (columns < C), 0.0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    tl.atomic_max(peak, tl.max(largest), sem="relaxed")


@triton.jit
def _scale(peak: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Volatile, so that each layout gets a conversion of its own. If they share one, ptxas 12.8 corrupts the second."""
    return tl.div_rn(LIMIT, tl.maximum(tl.load(peak, volatile=True), 1e-12))


@triton.jit(do_not_specialize=["N"])
def _cast(
    x: tl.tensor, peak: tl.tensor, matrix: tl.tensor, transposed: tl.tensor, scale: tl.tensor, N: int,
    C: tl.constexpr, STRIDE: tl.constexpr, LIMIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    # Last tile first: what `_peak` read last is still in the cache.
    rows, columns = _tile(tl.num_programs(0) - 1 - tl.program_id(0), C, ROWS, COLUMNS)
    inside, padded = (rows < N) & (columns < C), (N + 15) // 16 * 16
    factor, same_factor = _scale(peak, LIMIT), _scale(peak, LIMIT)
    values = tl.load(x + rows * STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(matrix + rows * C + columns, values * factor, inside)
    tl.store(transposed + columns * padded + rows, values * same_factor, (rows < padded) & (columns < C))
    if tl.program_id(0) == 0:
        tl.store(scale, factor)


def raise_peak(peak: Tensor, x: Tensor) -> Tensor:
    """Raise the fp32 scalar `peak` to the largest magnitude in x (N, C), and return it."""
    N, C = x.shape
    tiles = triton.cdiv(N, PEAK_TILE[0]) * triton.cdiv(C, PEAK_TILE[1])
    _peak[(min(tiles, PEAK_PROGRAMS),)](x, peak, N, tiles, C, x.stride(0), *PEAK_TILE, num_warps=8)
    return peak


def quantize(x: Tensor, dtype: torch.dtype, peak: Tensor | None = None) -> Quantized:
    """x (N, C), whose rows may lie apart, in an fp8 `dtype`. Its largest magnitude, if known, saves a pass."""
    x = x if x.stride(1) == 1 else x.contiguous()
    N, C = x.shape
    if peak is None:
        peak = raise_peak(x.new_zeros((), dtype=torch.float32), x)
    out = Quantized(x.new_empty(N, C, dtype=dtype), x.new_empty(C, N + -N % 16, dtype=dtype), torch.empty_like(peak))
    _cast[(triton.cdiv(N, CAST_TILE[0]) * triton.cdiv(C, CAST_TILE[1]),)](
        x, peak, *out, N, C, x.stride(0), torch.finfo(dtype).max, *CAST_TILE
    )
    return out
