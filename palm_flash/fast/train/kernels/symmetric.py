"""A batch of matrix products that are known to be symmetric: half the tiles are computed, and mirrored. For Muon."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128, 64, 8, 4  # its side and depth, then warps and pipeline stages


@triton.jit
def _symmetric(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, scales: tl.tensor, size: int, terms: int, each: int, stride: int,
    times: float, of_a: float, of_identity: float, TRANSPOSED: tl.constexpr, SCALED: tl.constexpr, ADDS: tl.constexpr,
    SIDE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sizes and factors are not constants, or each map and step would be compiled anew."""
    row, column = 1 if TRANSPOSED else stride, stride if TRANSPOSED else 1
    tile, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    down = ((tl.sqrt(8.0 * tile + 2) - 1) / 2).to(tl.int32)  # the lower triangle, row by row
    across = tile - down * (down + 1) // 2
    rows, columns, inner = down * SIDE + tl.arange(0, SIDE), across * SIDE + tl.arange(0, SIDE), tl.arange(0, DEPTH)
    a, b = a + matrix * each + rows[:, None] * row, b + matrix * each + columns[None, :] * row
    out += matrix * size * size
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, terms, DEPTH):
        at = (start + inner) * column
        total = tl.dot(tl.load(a + at[None, :]), tl.load(b + at[:, None]), total)
    total *= times * tl.load(scales + matrix) if SCALED else times
    if ADDS:
        total += of_a * tl.load(a + columns[None, :] * column).to(tl.float32)
        total += tl.where(rows[:, None] == columns[None, :], of_identity, 0.0)
    result = total.to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * size + columns[None, :], result)
    if down != across:
        tl.store(out + columns[:, None] * size + rows[None, :], tl.trans(result))


def symmetric_product(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    factors: tuple[float, float, float] = (1, 0, 0),
    scales: Tensor | None = None,
) -> Tensor:
    """a @ b.mT, a and the identity, each times its factor, summed. `scales` (count,) is a further factor on the first.

    a and b are (count, N, K) with equal strides, of which one is 1, and 64 divides N and K.
    """
    (count, N, K), (each, row, column), (side, depth, warps, stages) = a.shape, a.stride(), TILE
    side, out = 64 if N % side else side, a.new_empty((count, N, N), dtype=dtype)
    _symmetric[(N // side * (N // side + 1) // 2, count)](
        a, b, out, a if scales is None else scales, N, K, each, max(row, column), *map(float, factors), row == 1,
        scales is not None, any(factors[1:]), side, depth, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
