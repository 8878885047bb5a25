"""LayerNorm or RMS norm, whose backward pass also adds the gradient of the residual. Stands for `layers.norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.kernels import cdiv, next_power_of_2


@triton.jit
def standardize(
    x: tl.tensor, inside: tl.tensor, C: tl.constexpr, EPS: tl.constexpr, RMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The normed rows of x before their gain, and the factor that took. x is fp32, and 0 where not `inside`."""
    if not RMS:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / C, 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1) / C + EPS)[:, None]
    return x * factor, factor


@triton.jit(do_not_specialize=["N"])
def _forward(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, copy: tl.tensor, N: int,
    C: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, COPY: tl.constexpr, RMS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = rows * C + columns, (rows < N) & (columns < C)
    values = tl.load(x + at, inside, 0.0)
    unit, _ = standardize(values.to(tl.float32), inside, C, EPS, RMS)
    tl.store(out + at, unit * tl.load(gain + columns, columns < C).to(tl.float32), inside)
    if COPY:
        tl.store(copy + at, values, inside)


@triton.jit(do_not_specialize=["N"])
def _backward(
    d_out: tl.tensor, d_residual: tl.tensor, x: tl.tensor, gain: tl.tensor, d_x: tl.tensor, d_gains: tl.tensor, N: int,
    C: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, RESIDUAL: tl.constexpr,
    RMS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    g = tl.load(gain + columns, columns < C, 0.0).to(tl.float32)
    d_gain = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, N, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * C + columns, (rows < N) & (columns < C)
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        d = tl.load(d_out + at, inside, 0.0).to(tl.float32)
        total = tl.load(d_residual + at, inside, 0.0).to(tl.float32) if RESIDUAL else 0.0
        unit, factor = standardize(values, inside, C, EPS, RMS)
        d_gain += d * unit
        d *= g
        through_mean = 0.0 if RMS else tl.sum(d, 1)[:, None]
        total += factor * (d - (through_mean + unit * tl.sum(d * unit, 1)[:, None]) / C)
        tl.store(d_x + at, total, inside)
    tl.atomic_add(d_gains + columns, tl.sum(d_gain, 0)[None, :], columns < C, sem="relaxed")


@triton.jit
def _add_and_norm(
    x: tl.tensor, pending: tl.tensor, gain: tl.tensor, out: tl.tensor,
    C: tl.constexpr, EPS: tl.constexpr, SLICES: tl.constexpr, BLOCK: tl.constexpr, RMS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = tl.program_id(0) * C + columns, columns < C
    values, g = tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(gain + columns, inside).to(tl.float32)
    for index in tl.static_range(SLICES):
        values += tl.load(pending + index * tl.num_programs(0) * C + at, inside, 0.0).to(tl.float32)
    tl.store(x + at, values, inside)
    unit, _ = standardize(values, inside, C, EPS, RMS)
    tl.store(out + at, unit * g, inside)


def _tile(C: int) -> tuple[int, int, int]:
    block = next_power_of_2(C)
    rows = max(2048 // block, 1)
    return rows, block, min(max(rows * block // 512, 1), 16)


def norm(x: Tensor, gain: Tensor, eps: float, copy: Tensor | None = None, rms: bool = False) -> Tensor:
    """The norm of x (N, C). It also fills `copy` with x, for a matrix product to add to."""
    (N, C), out = x.shape, torch.empty_like(x)
    rows, block, warps = _tile(C)
    _forward[(cdiv(N, rows),)](
        x, gain, out, out if copy is None else copy, N, C, eps, rows, block, copy is not None, rms, num_warps=warps
    )
    return out


def add_and_norm(x: Tensor, pending: Tensor | None, gain: Tensor, eps: float, rms: bool = False) -> Tensor:
    """Add the slices `pending` (slices, N, C) to x (N, C) in place, and return its norm."""
    (N, C), out = x.shape, torch.empty_like(x)
    slices, block = 0 if pending is None else len(pending), next_power_of_2(C)
    _add_and_norm[(N,)](x, pending, gain, out, C, eps, slices, block, rms, num_warps=min(max(block // 256, 1), 16))
    return out


def norm_backward(
    d_out: Tensor, d_residual: Tensor | None, x: Tensor, gain: Tensor, eps: float, rms: bool = False
) -> tuple[Tensor, Tensor]:
    """The gradients of x, with `d_residual` added, and of the gain."""
    (N, C), d_x = x.shape, torch.empty_like(x)
    rows, block, warps = _tile(C)
    d_gain = x.new_zeros(C, dtype=torch.float32)
    _backward[(min(cdiv(N, rows), 512),)](
        d_out.contiguous(), x if d_residual is None else d_residual.contiguous(), x, gain, d_x, d_gain, N,
        C, eps, rows, block, d_residual is not None, rms, num_warps=warps,
    )  # fmt: skip
    return d_x, d_gain
