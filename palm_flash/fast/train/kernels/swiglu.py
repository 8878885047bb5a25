"""SwiGLU with dropout, in place in a projection. Stands for `value * silu(gate)` and the `cat` in `layers.block`.

    before    [ q  k  v          | value | gate ]
    after     [ spent | attended | gated | gate ]

The middle two are then the input of the output projection, so a block keeps one wide buffer and not two. The backward
pass does without `value`: d gated / d gate = gated x (1 / gate + 1 - sigmoid(gate)).
A serial block's feed-forward has the last two parts alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.kernels import cdiv

ROWS, COLUMNS = 16, 128


@triton.jit
def kept(seed: tl.tensor, index: tl.tensor, DROPOUT: tl.constexpr) -> tl.tensor:
    """0 or 1 / (1 - DROPOUT), from a hash of the element's index: the backward pass needs only the seed."""
    bits = index.to(tl.uint32) * 0x2C9277B5 + tl.load(seed).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x31848BAB
    return tl.where((bits >> 8).to(tl.int32) >= DROPOUT * 16777216, 1 / (1 - DROPOUT), 0.0)


@triton.jit
def off_zero(gate: tl.tensor) -> tl.tensor:
    """The gate, moved off an exact 0, where `gated` would keep no trace of the value."""
    gate = gate.to(tl.float32)
    return tl.where(gate == 0, 2.0**-14, gate)


@triton.jit
def _write(at: tl.tensor, values: tl.tensor, inside: tl.tensor, peak: tl.tensor) -> None:
    """Store `values`. Given a `peak`, raise it to their largest magnitude, which spares the cast to fp8 a pass."""
    values = values.to(at.dtype.element_ty)
    tl.store(at, values, inside)
    if peak is not None:
        tl.atomic_max(peak, tl.max(tl.where(inside, tl.abs(values.to(tl.float32)), 0.0)), sem="relaxed")


@triton.jit(do_not_specialize=["N"])
def _swiglu(
    proj: tl.tensor, attended: tl.tensor, d_hidden: tl.tensor, d_proj: tl.tensor, seed: tl.tensor, peak: tl.tensor,
    N: int, F: tl.constexpr, QKV: tl.constexpr, HD: tl.constexpr, DROPOUT: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, START: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (F + HD - START + COLUMNS - 1) // COLUMNS
    tokens = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    first = START + tl.program_id(0) % across * COLUMNS
    rows, columns = tokens.to(tl.int64), first + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * (QKV + 2 * F) + QKV + columns, (tokens < N) & (columns < F + HD)
    if first >= F:  # the last programs of a row move attention's part
        if BACKWARD:
            tl.store(
                attended + rows * HD + columns - F, tl.load(d_hidden + rows * (HD + F) + columns - F, inside), inside
            )
        else:
            _write(proj + at - F - HD, tl.load(attended + rows * HD + columns - F, inside), inside, peak)
    else:
        gate = off_zero(tl.load(proj + at + F, inside))
        sigmoid = tl.sigmoid(gate)
        factor = gate * sigmoid
        if DROPOUT > 0:
            factor *= kept(seed, tokens * F + columns, DROPOUT)
        held = tl.load(proj + at, inside).to(tl.float32)  # the value going forward, and `gated` going back
        if BACKWARD:
            d_gated = tl.load(d_hidden + rows * (HD + F) + HD + columns, inside).to(tl.float32)
            _write(d_proj + at, d_gated * factor, inside, peak)
            _write(d_proj + at + F, d_gated * (held / gate + held * (1 - sigmoid)), inside, peak)
        else:
            _write(proj + at, held * factor, inside, peak)


def _launch(
    proj: Tensor, attended: Tensor, d_hidden: Tensor, d_proj: Tensor, F: int, dropout: float, seed: Tensor,
    peak: Tensor | None, start: int = 0,
) -> None:  # fmt: skip
    (N, width), HD = proj.shape, attended.shape[1]
    _swiglu[(cdiv(N, ROWS) * cdiv(F + HD - start, COLUMNS),)](
        proj, attended, d_hidden, d_proj, seed, peak, N, F, width - 2 * F, HD, float(dropout), d_proj is not proj,
        ROWS, COLUMNS, start, num_warps=8,
    )  # fmt: skip


def swiglu(
    proj: Tensor,
    attended: Tensor,
    F: int,
    dropout: float,
    seed: Tensor,
    peak: Tensor | None = None,
    is_gated: bool = False,
) -> Tensor:
    """Overwrite `proj` as drawn above, and return the view [attended | gated]. With `is_gated`, that half is done."""
    if attended.shape[1] or not is_gated:
        _launch(proj, attended, proj, proj, F, dropout, seed, peak, F * is_gated)
    return proj[:, -2 * F - attended.shape[1] : -F]


def swiglu_backward(
    d_hidden: Tensor, proj: Tensor, F: int, dropout: float, seed: Tensor, peak: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gradient of the projection, with its q, k and v columns left unwritten, and that of `attended`."""
    d_proj, d_attended = proj.new_empty(proj.shape), proj.new_empty(len(proj), d_hidden.shape[1] - F)
    _launch(proj, d_attended, d_hidden, d_proj, F, dropout, seed, peak)
    return d_proj, d_attended
