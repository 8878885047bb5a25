"""Reading an int8 matrix with a scale for each row. Stands for `runtime.quantized.Int8Linear`."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def as_float(weights: tl.tensor, INT8: tl.constexpr) -> tl.tensor:
    """The GPU's conversion from integers is too slow to keep up with its memory. This adds to a float's mantissa."""
    if INT8:
        wide = (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        wide = weights.to(tl.float32)
    return wide


@triton.jit
def _dequantize(weight: tl.tensor, scale: tl.tensor, out: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, inner = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = as_float(tl.load(weight + row * K + inner, inner < K, 0), True)
    tl.store(out + row * K + inner, values * tl.load(scale + row).to(tl.float32), inner < K)


@triton.jit(do_not_specialize=["M"])
def _int8_product(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, out: tl.tensor, M: int, N: tl.constexpr, K: tl.constexpr,
    EACH: tl.constexpr, ROWS: tl.constexpr, VECTORS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    part, vectors = tl.program_id(1), tl.program_id(2) * VECTORS + tl.arange(0, VECTORS)[None, :]
    total = tl.zeros((ROWS, VECTORS), tl.float32)
    for start in range(0, EACH, DEPTH):
        inner = part * EACH + start + tl.arange(0, DEPTH)
        tile = tl.load(weight + rows * K + inner[None, :], (rows < N) & (inner[None, :] < K), 0)
        inputs = tl.load(x + vectors * K + inner[:, None], (vectors < M) & (inner[:, None] < K), 0.0)
        total = tl.dot(tile.to(inputs.dtype), inputs, total, input_precision="ieee")
    total *= tl.load(scale + rows, rows < N).to(tl.float32)
    tl.store(out + (part * M + vectors).to(tl.int64) * N + rows, total, (rows < N) & (vectors < M))


def dequantized(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix in floats, for a product with many tokens."""
    (N, K), out = weight.shape, weight.new_empty(weight.shape, dtype=dtype)
    _dequantize[(N, triton.cdiv(K, 2048))](weight.contiguous(), scale.contiguous(), out, K, 2048)
    return out


def project_int8(x: Tensor, weight: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    """Fill and return `out` (slices, M, N), whose slices add up to x @ (weight x scale).T."""
    (slices, M, N), K, depth = out.shape, weight.shape[1], 256 // x.itemsize
    vectors, each = min(max(triton.next_power_of_2(M), 16), 64), triton.cdiv(K, slices * depth) * depth
    grid = triton.cdiv(N, 64), slices, triton.cdiv(M, vectors)
    _int8_product[grid](x, weight, scale, out, M, N, K, each, 64, vectors, depth, num_stages=4)
    return out
