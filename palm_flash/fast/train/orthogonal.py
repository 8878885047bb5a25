"""Muon's five Newton-Schulz steps in under half the arithmetic. It equals `training.muon.orthogonalize`.

A step multiplies X by a polynomial of its Gram matrix, and so takes that matrix to factor x Gram x factor. The steps
can therefore run on small square matrices alone, with X meeting only their product. All of those matrices commute, so
every product of them is symmetric. Rounding errors grow on this route, so after three steps the Gram matrix is made
anew, and the squares are in fp16, which has three more bits than bf16.
"""

import torch
from torch import Tensor


def covers(x: Tensor) -> bool:
    """Whether the kernel has tiles for a stack of matrices, whose offsets it keeps in 32 bits."""
    has_tiles = x.shape[1] % 64 == x.shape[2] % 64 == 0 and 1 in x.stride()[1:]
    return x.dtype == torch.bfloat16 and has_tiles and x.stride(0) < 2**31


def orthogonalize(maps: Tensor, coefficients: tuple[float, float, float]) -> None:
    """In place, for matrices (N, rows, columns)."""
    from palm_flash.fast.train.kernels.symmetric import symmetric_product as product

    (a, b, c), (_, rows, columns), half, x = coefficients, maps.shape, torch.float16, maps
    for first, steps in (True, 3), (False, 2):
        wide = x.mT if rows > columns else x
        # X must start with norm 1. Scaling the small matrices spares it a pass.
        if first:
            scales = 1 / torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float32).clamp(min=1e-15)
        else:
            scales = torch.ones_like(scales)  # so that both rounds run the same compiled kernels
        gram = product(wide, wide, half, scales=scales.square() if first else scales)
        total = factor = product(gram, gram, half, (c, b, a))
        for step in range(1, steps):
            gram = product(factor, product(factor, gram, half), half)
            factor = product(gram, gram, half, (c, b, a))
            if step < steps - 1:
                total = product(total, factor, half)
        total = product(total, factor, x.dtype, (1 if first else max(rows / columns, 1) ** 0.5, 0, 0), scales)
        x = torch.bmm(*((x, total) if rows > columns else (total, x)), out=None if first else maps)
