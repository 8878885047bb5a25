"""Log-softmax and its gradient over rows of logits, in place. Stands for `fast.train.loss.softmax_rows`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.kernels import next_power_of_2


@triton.jit(do_not_specialize=["rows"])
def _softmax(
    logits: tl.tensor, targets: tl.tensor, slopes: tl.tensor, results: tl.tensor, rows: int,
    sharpness: float, z_loss: float, V: tl.constexpr, BLOCK: tl.constexpr, GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * V
    target = tl.load(targets + row)
    real = target >= 0
    picked = tl.load(logits + tl.maximum(target, 0)).to(tl.float32) * sharpness

    # Running sums of exp(s - top) and of s x exp(s - top), rescaled whenever the top score moves.
    top = -1e30
    total, moment = 0.0, 0.0
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.where(columns < V, tl.load(logits + columns, columns < V).to(tl.float32) * sharpness, -1e30)
        new_top = tl.maximum(top, tl.max(scores))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights)
        if not GRADIENT:
            moment = moment * fade + tl.sum(weights * scores)
        top = new_top
    log_z = top + tl.log(total)
    tl.store(results + row, tl.where(real, picked - log_z - z_loss * log_z * log_z, 0.0))

    if GRADIENT:
        tl.store(results + rows + row, 0.0)
        slope = tl.where(real, tl.load(slopes + row), 0.0) * sharpness
        pull = 1 + 2 * z_loss * log_z
        for start in range(0, V, BLOCK):  # backwards: what was read last is likeliest to be still in the cache
            columns = (V - 1) // BLOCK * BLOCK - start + tl.arange(0, BLOCK)
            p = tl.exp(tl.load(logits + columns, columns < V).to(tl.float32) * sharpness - log_z)
            tl.store(logits + columns, slope * (tl.where(columns == target, 1.0, 0.0) - pull * p), columns < V)
    else:
        tl.store(results + rows + row, tl.where(real, log_z - moment / total, 0.0))


def softmax_rows(logits: Tensor, targets: Tensor, slopes: Tensor | None, temperature: float, z_loss: float) -> Tensor:
    rows, V = logits.shape
    results = logits.new_empty((2, rows), dtype=torch.float32)
    block, each_warp = (4096, 1024) if slopes is None else (8192, 512) if V % 16384 else (16384, 1024)
    block = min(next_power_of_2(V), block)
    _softmax[(rows,)](
        logits, targets.contiguous(), results if slopes is None else slopes.contiguous(), results, rows,
        1 / temperature, float(z_loss), V, block, slopes is not None, num_warps=max(block // each_warp, 1),
    )  # fmt: skip
    return results
