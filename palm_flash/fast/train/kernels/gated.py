"""SwiGLU inside the matrix product beside it. Stands for those products together with `kernels.swiglu`.

In a narrow model the products are short, and the wide activations' trips through memory cost more than the arithmetic.
Going forward, the value never leaves the registers. Going back, neither does the gradient of `gated`.
Tiles move by sm90's copy engine (TMA); without it these lose to cuBLAS.
"""

import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.train.kernels.swiglu import kept, off_zero

# Tokens, columns and depth of a tile, then warps and pipeline stages.
FORWARD, BACKWARD = (128, 64, 64, 8, 3), (128, 128, 64, 4, 3)


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _inverse(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """One instruction, where a division also takes care of subnormal numbers. Triton's interpreter runs no PTX."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) if PTX else 1 / x


@triton.jit
def _sigmoid(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _inverse(1 + tl.exp2(x * -1.4426950408889634), PTX)


@triton.jit
def _forward(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, seed: tl.tensor, C: tl.constexpr, F: tl.constexpr,
    DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0) // (F // COLUMNS) * ROWS, tl.program_id(0) % (F // COLUMNS) * COLUMNS
    both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    for start in range(0, C, DEPTH):
        both = tl.dot(x.load([row, start]), weight.load([0, column, start]).reshape(2 * COLUMNS, DEPTH).T, both)
    value, gate = _halves(both)
    gate = off_zero(gate)
    out.store([row, F + column], gate.to(out.dtype))
    gated = value * gate * _sigmoid(gate, PTX)
    if DROPOUT > 0:
        gated *= kept(seed, (row + tl.arange(0, ROWS)[:, None]) * F + column + tl.arange(0, COLUMNS)[None, :], DROPOUT)
    out.store([row, column], gated.to(out.dtype))


@triton.jit
def _gate_backward(
    d_gated: tl.tensor, proj: tl.tensor, d_proj: tl.tensor, seed: tl.tensor, row: tl.tensor, column: tl.tensor,
    F: tl.constexpr, DROPOUT: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    gate, gated = off_zero(proj.load([row, F + column])), proj.load([row, column]).to(tl.float32)
    sigmoid = _sigmoid(gate, PTX)
    d_value = d_gated * gate * sigmoid
    if DROPOUT > 0:
        index = (row + tl.arange(0, gate.shape[0])[:, None]) * F + column + tl.arange(0, gate.shape[1])[None, :]
        d_value *= kept(seed, index, DROPOUT)
    d_proj.store([row, column], d_value.to(d_proj.dtype))
    d_proj.store([row, F + column], (d_gated * gated * (_inverse(gate, PTX) + 1 - sigmoid)).to(d_proj.dtype))


@triton.jit
def _backward(
    d_out: tl.tensor, weight: tl.tensor, proj: tl.tensor, d_proj: tl.tensor, seed: tl.tensor, C: tl.constexpr,
    F: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PTX: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0) // (F // COLUMNS) * ROWS, tl.program_id(0) % (F // COLUMNS) * COLUMNS
    d_gated = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, C, DEPTH):
        d_gated = tl.dot(d_out.load([row, start]), weight.load([start, column]), d_gated)
    left, right = _halves(d_gated)  # one at a time, which needs half the registers
    _gate_backward(left, proj, d_proj, seed, row, column, F, DROPOUT, PTX)
    _gate_backward(right, proj, d_proj, seed, row, column + COLUMNS // 2, F, DROPOUT, PTX)


def project_and_gate(x: Tensor, weight: Tensor, out: Tensor, dropout: float, seed: Tensor) -> None:
    """Fill `out` (N, 2F), whose rows may lie apart, with [gated | gate]. `weight` (2F, C) makes [value | gate]."""
    (N, C), F, (rows, columns, depth, warps, stages) = x.shape, len(weight) // 2, FORWARD
    operands = _tiled(x, rows, depth), _tiled(weight.view(2, F, C), 2, columns, depth), _tiled(out, rows, columns)
    _forward[(triton.cdiv(N, rows) * (F // columns),)](
        *operands, seed, C, F, float(dropout), rows, columns, depth, not x.is_cpu, num_warps=warps, num_stages=stages
    )


def project_and_gate_backward(
    d_out: Tensor, weight: Tensor, proj: Tensor, d_proj: Tensor, dropout: float, seed: Tensor
) -> None:
    """Fill `d_proj` (N, 2F) from [gated | gate] in `proj`, where the gradient of `gated` is `d_out @ weight` (C, F)."""
    N, (C, F), (rows, columns, depth, warps, stages) = len(d_out), weight.shape, BACKWARD
    halves = (_tiled(t, rows, columns // 2) for t in (proj, d_proj))
    _backward[(triton.cdiv(N, rows) * (F // columns),)](
        _tiled(d_out, rows, depth), _tiled(weight, depth, columns), *halves, seed, C, F, float(dropout),
        rows, columns, depth, not proj.is_cpu, num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _tiled(matrix: Tensor, *tile: int) -> object:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(matrix, list(tile))
