"""SwiGLU with dropout, computed on the tiles of the matrix product next to it while they are still in registers.

A block's projection has the columns [q k v | value | gate], and its hidden layer has [attended | gated]. These kernels
fill the feed-forward columns of both. Twin: `value * silu(gate)` in `layers.block`.
"""

import triton
import triton.language as tl
from torch import Tensor

FORWARD = (128, 128, 64, 8, 3)  # rows, columns, depth of a tile; warps; pipeline stages
BACKWARD = (128, 64, 64, 4, 3)


@triton.jit
def _kept(seed: tl.tensor, index: tl.tensor, DROPOUT: tl.constexpr) -> tl.tensor:
    """0 or 1 / (1 - DROPOUT), from a hash of the element's index: the backward pass needs only the seed."""
    bits = index.to(tl.uint32) * 0x2C9277B5 + tl.load(seed).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x31848BAB
    return tl.where((bits >> 8).to(tl.int32) >= DROPOUT * 16777216, 1 / (1 - DROPOUT), 0.0)


@triton.jit
def _tile(N: int, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and first column. Programs that run together share 8 tiles of rows, to stay in L2."""
    group, within = tl.program_id(0) // (8 * (F // COLUMNS)), tl.program_id(0) % (8 * (F // COLUMNS))
    height = tl.minimum(tl.cdiv(N, ROWS) - group * 8, 8)
    return (group * 8 + within % height) * ROWS + tl.arange(0, ROWS)[:, None], within // height * COLUMNS


@triton.jit(do_not_specialize=["N"])
def _forward(
    normed: tl.tensor, weight: tl.tensor, proj: tl.tensor, hidden: tl.tensor, seed: tl.tensor, N: int,
    C: tl.constexpr, F: tl.constexpr, QKV: tl.constexpr, HD: tl.constexpr, DROPOUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRODUCT: tl.constexpr,
) -> None:  # fmt: skip
    tokens, first = _tile(N, F, ROWS, COLUMNS)
    rows, columns, inside = tokens.to(tl.int64), first + tl.arange(0, COLUMNS)[None, :], tokens < N
    at = proj + rows * (QKV + 2 * F) + QKV + columns
    if PRODUCT:
        # Value and gate columns alternate in the tile, so that each pair lands in one thread.
        paired, inner = tl.arange(0, 2 * COLUMNS)[None, :], tl.arange(0, DEPTH)
        left = normed + tl.minimum(rows, N - 1) * C + inner[None, :]
        right = weight + (QKV + first + paired // 2 + paired % 2 * F).to(tl.int64) * C + inner[:, None]
        total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for start in range(0, C, DEPTH):
            total = tl.dot(tl.load(left + start), tl.load(right + start), total)
        value, gate = tl.split(tl.reshape(total.to(proj.dtype.element_ty), (ROWS, COLUMNS, 2)))
        tl.store(at, value, inside)
        tl.store(at + F, gate, inside)
    else:
        value, gate = tl.load(at, inside), tl.load(at + F, inside)
    gate = gate.to(tl.float32)
    gated = value * gate * tl.sigmoid(gate)
    if DROPOUT > 0:
        gated *= _kept(seed, tokens * F + columns, DROPOUT)
    tl.store(hidden + rows * (HD + F) + HD + columns, gated, inside)


@triton.jit(do_not_specialize=["N"])
def _backward(
    d_out: tl.tensor, weight: tl.tensor, proj: tl.tensor, d_proj: tl.tensor, hidden: tl.tensor, seed: tl.tensor, N: int,
    C: tl.constexpr, F: tl.constexpr, QKV: tl.constexpr, HD: tl.constexpr, DROPOUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRODUCT: tl.constexpr,
) -> None:  # fmt: skip
    tokens, first = _tile(N, F, ROWS, COLUMNS)
    rows, columns, inside = tokens.to(tl.int64), first + tl.arange(0, COLUMNS)[None, :], tokens < N
    at = rows * (QKV + 2 * F) + QKV + columns
    value, gate = tl.load(proj + at, inside), tl.load(proj + at + F, inside)
    if PRODUCT:
        inner = tl.arange(0, DEPTH)
        left = d_out + tl.minimum(rows, N - 1) * C + inner[None, :]
        right = weight + inner[:, None] * (HD + F) + HD + columns
        d_gated = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, C, DEPTH):
            d_gated = tl.dot(tl.load(left + start), tl.load(right + start * (HD + F)), d_gated)
        d_gated = d_gated.to(proj.dtype.element_ty).to(tl.float32)
    else:
        d_gated = tl.load(hidden + rows * (HD + F) + HD + columns, inside).to(tl.float32)
    value, gate = value.to(tl.float32), gate.to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    kept = sigmoid * _kept(seed, tokens * F + columns, DROPOUT) if DROPOUT > 0 else sigmoid
    tl.store(d_proj + at, d_gated * gate * kept, inside)
    tl.store(d_proj + at + F, d_gated * value * kept * (1 + gate * (1 - sigmoid)), inside)
    tl.store(hidden + rows * (HD + F) + HD + columns, value * gate * kept, inside)


def _launch(
    kernel: triton.JITFunction, tile: tuple[int, ...], tensors: tuple[Tensor, ...], F: int, dropout: float
) -> None:
    (N, C), proj, hidden = tensors[0].shape, tensors[2], tensors[-2]
    rows, columns, depth, warps, stages = tile
    kernel[(triton.cdiv(N, rows) * (F // columns),)](
        *tensors, N, C, F, proj.shape[1] - 2 * F, hidden.shape[1] - F, float(dropout), rows, columns, depth, depth > 0,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


def project_swiglu(
    normed: Tensor, w_in: Tensor, F: int, HD: int, dropout: float, seed: Tensor
) -> tuple[Tensor, Tensor]:
    """The whole projection `normed @ w_in.T`, and a hidden layer whose gated columns are filled."""
    import torch

    proj, hidden = normed.new_empty(len(normed), len(w_in)), normed.new_empty(len(normed), HD + F)
    rest = len(w_in) - 2 * F if FORWARD[2] else len(w_in)
    torch.mm(normed, w_in[:rest].T, out=proj[:, :rest])
    _launch(_forward, FORWARD, (normed, w_in, proj, hidden, seed), F, dropout)
    return proj, hidden


def project_swiglu_backward(
    d_out: Tensor, w_out: Tensor, proj: Tensor, F: int, dropout: float, seed: Tensor
) -> tuple[Tensor, Tensor]:
    """The projection's gradient and the hidden layer once more, each with its feed-forward columns filled."""
    import torch

    d_proj, hidden = torch.empty_like(proj), proj.new_empty(len(proj), w_out.shape[1])
    if not BACKWARD[2]:
        torch.mm(d_out, w_out[:, -F:], out=hidden[:, -F:])
    _launch(_backward, BACKWARD, (d_out, w_out, proj, d_proj, hidden, seed), F, dropout)
    return d_proj, hidden
