"""The optimizers' elementwise steps, each in one pass over memory. They take contiguous tensors of equal size.

They stand for the functions of the same names in `training.optimizer` and `training.muon`. `torch.compile` can fuse
those too, but it takes seconds to start in every process.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.kernels import cdiv

BLOCK = 1024


@triton.jit
def _adamw(
    weight: tl.tensor, gradient: tl.tensor, mean: tl.tensor, square: tl.tensor, step: tl.tensor, lr: tl.tensor,
    decay: tl.tensor, divisor: tl.tensor, cast: tl.tensor, N: int,
    beta1: float, beta2: float, log_beta1: float, log_beta2: float, eps: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, scale, count = at < N, tl.load(divisor), tl.load(step)
    if scale < float("inf"):  # or else the update is skipped
        g, w = tl.load(gradient + at, inside).to(tl.float32) / scale, tl.load(weight + at, inside)
        m = g + beta1 * (tl.load(mean + at, inside) - g)
        v = g * g + beta2 * (tl.load(square + at, inside) - g * g)
        direction = m / (1 - tl.exp(count * log_beta1)) / (tl.sqrt(v / (1 - tl.exp(count * log_beta2))) + eps)
        w -= tl.load(lr) * (direction + tl.load(decay) * w)
        tl.store(weight + at, w, inside)
        tl.store(mean + at, m, inside)
        tl.store(square + at, v, inside)
        if cast is not None:
            tl.store(cast + at, w, inside)


@triton.jit
def _momentum(
    gradient: tl.tensor, momentum: tl.tensor, update: tl.tensor, divisor: tl.tensor, beta: tl.tensor, N: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, scale, b = at < N, tl.load(divisor), tl.load(beta)
    m = tl.load(momentum + at, inside)
    g = tl.where(scale < float("inf"), tl.load(gradient + at, inside).to(tl.float32) / scale, m)
    m = g + b * (m - g)
    tl.store(momentum + at, m, inside)
    tl.store(update + at, g + b * (m - g), inside)


@triton.jit
def _apply(
    weight: tl.tensor, update: tl.tensor, lr: tl.tensor, decay: tl.tensor, cast: tl.tensor, N: int, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < N
    w = tl.load(weight + at, inside)
    w -= tl.load(lr) * (tl.load(update + at, inside).to(tl.float32) + tl.load(decay) * w)
    tl.store(weight + at, w, inside)
    if cast is not None:
        tl.store(cast + at, w, inside)


def adamw_update(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: Tensor, lr: Tensor, decay: Tensor,
    divisor: Tensor, cast: Tensor | None = None, *, betas: tuple[float, float], eps: float,
) -> None:  # fmt: skip
    N, settings = weight.numel(), (*betas, *map(math.log, betas), eps)
    _adamw[(cdiv(N, BLOCK),)](weight, gradient, mean, square, step, lr, decay, divisor, cast, N, *settings, BLOCK)


def advance_momentum(gradient: Tensor, momentum: Tensor, update: Tensor, divisor: Tensor, beta: Tensor) -> None:
    N = gradient.numel()
    _momentum[(cdiv(N, BLOCK),)](gradient, momentum, update, divisor, beta, N, BLOCK)


def apply_update(weight: Tensor, update: Tensor, lr: Tensor, decay: Tensor, cast: Tensor | None = None) -> None:
    N = weight.numel()
    _apply[(cdiv(N, BLOCK),)](weight, update, lr, decay, cast, N, BLOCK)
