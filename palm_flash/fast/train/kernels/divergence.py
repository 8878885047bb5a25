"""The KL divergence between rows of logits, in one pass over them. Stands for `tasks.objectives.kl_divergence`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.kernels import next_power_of_2


@triton.jit
def _divergence(
    logits: tl.tensor, reference: tl.tensor, results: tl.tensor, sharpness: float, V: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    # With scores a and b, KL = sum(softmax(a) x (a - b)) - logsumexp(a) + logsumexp(b).
    # Each running sum is rescaled whenever its top score moves.
    row = tl.program_id(0).to(tl.int64)
    top_a, top_b = -1e30, -1e30
    total_a, total_b, gap = 0.0, 0.0, 0.0
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        a = tl.load(logits + row * V + columns, columns < V, -float("inf")).to(tl.float32) * sharpness
        b = tl.load(reference + row * V + columns, columns < V, -float("inf")).to(tl.float32) * sharpness
        new_a, new_b = tl.maximum(top_a, tl.max(a)), tl.maximum(top_b, tl.max(b))
        weights, fade = tl.exp(a - new_a), tl.exp(top_a - new_a)
        gap = gap * fade + tl.sum(weights * (tl.where(weights > 0, a, 0.0) - tl.where(weights > 0, b, 0.0)))
        total_a = total_a * fade + tl.sum(weights)
        total_b = total_b * tl.exp(top_b - new_b) + tl.sum(tl.exp(b - new_b))
        top_a, top_b = new_a, new_b
    tl.store(results + row, gap / total_a - (top_a - top_b) - (tl.log(total_a) - tl.log(total_b)))


def kl_divergence(logits: Tensor, reference_logits: Tensor, temperature: float) -> Tensor:
    """(rows,) in fp32, from two tensors of (rows, V)."""
    rows, V = logits.shape
    results, block = logits.new_empty(rows, dtype=torch.float32), min(next_power_of_2(V), 4096)
    _divergence[(rows,)](logits.contiguous(), reference_logits.contiguous(), results, 1 / temperature, V, block)
    return results
