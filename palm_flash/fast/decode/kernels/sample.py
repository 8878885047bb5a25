"""Drawing each row's next token and fetching its embedding, with no sort. Stands for `generation.sampling.sample`.

Top-k and top-p both keep the logits from some cut upward, and bisection finds the cut. The settings are read from
device memory, so one captured graph serves them all.
"""

import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.decode.kernels import overlap
from palm_flash.fast.decode.kernels.overlap import admit_next, wait


@triton.jit
def _scores(logits: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(logits + columns, columns < V, float("-inf")).to(tl.float32)


@triton.jit
def _weights(scores: tl.tensor, cut: tl.tensor, top: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.where(scores >= cut, tl.exp((scores - top) * sharpness), 0.0)


@triton.jit
def _lane_weights(
    logits: tl.tensor, cut: tl.tensor, top: tl.tensor, sharpness: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Lane i holds the tokens i, i + BLOCK, i + 2 BLOCK and so on. This is the weight of each lane."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        total += _weights(_scores(logits, start + tl.arange(0, BLOCK), V), cut, top, sharpness)
    return total


@triton.jit
def _highest_cut(
    logits: tl.tensor, low: tl.tensor, top: tl.tensor, sharpness: tl.tensor, wanted: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest logit from which upward the weight is at least `wanted`. At sharpness 0, weight is a count."""
    high = top
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        total = tl.zeros((BLOCK,), tl.float32)
        above, below = tl.full((BLOCK,), high, tl.float32), tl.full((BLOCK,), low, tl.float32)
        for start in range(0, V, BLOCK):
            scores = _scores(logits, start + tl.arange(0, BLOCK), V)
            total += _weights(scores, middle, top, sharpness)
            above = tl.where(scores >= middle, tl.minimum(above, scores), above)
            below = tl.where(scores < middle, tl.maximum(below, scores), below)
        # Each bound moves on to a logit that exists, so the two meet after about log V rounds.
        if tl.sum(total) >= wanted:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _draw(weights: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """An index with probability proportional to its weight; never one of weight 0, however the sums round."""
    index, running = tl.arange(0, SIZE), tl.cumsum(weights, 0)
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.min(tl.where((running > uniform * tl.max(running)) & (weights > 0), index, last))


@triton.jit
def _sample(
    logits: tl.tensor, settings: tl.tensor, seed: tl.tensor, tokens: tl.tensor, produced: tl.tensor, lengths: tl.tensor,
    embedding: tl.tensor, x: tl.tensor, capacity: int, embed_scale: float,
    V: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr, DEEP: tl.constexpr, WIDE: tl.constexpr,
    MIN_P: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    admit_next(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    logits += row * V
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    min_p = tl.load(settings + 3) if MIN_P else 0.0
    step, length = tl.load(produced + row), tl.load(lengths + row)
    first, second, _, _ = tl.rand4x(tl.load(seed), row * 16777216 + step)

    highs = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, V, BLOCK):
        highs = tl.maximum(highs, _scores(logits, start + tl.arange(0, BLOCK), V))
    top = tl.max(highs)
    sharpness = 1 / tl.maximum(temperature, 1e-20)
    cut = top - 100 * temperature  # lower logits have no weight in fp32
    first, second = tl.where(temperature == 0, 0.0, first), tl.where(temperature == 0, 0.0, second)  # greedy
    if top_k < V:
        cut = _highest_cut(logits, cut, top, 0.0, top_k, V, BLOCK)
    if top_p < 1:
        wanted = top_p * tl.sum(_lane_weights(logits, cut, top, sharpness, V, BLOCK))
        cut = _highest_cut(logits, cut, top, sharpness, wanted, V, BLOCK)
    if MIN_P:
        cut = tl.maximum(cut, top + temperature * tl.log(tl.maximum(min_p, 1e-37)))

    token = _draw(_lane_weights(logits, cut, top, sharpness, V, BLOCK), first, BLOCK)
    if DEEP > 1:
        lane = _scores(logits, token + tl.arange(0, DEEP) * BLOCK, V)
        token += _draw(_weights(lane, cut, top, sharpness), second, DEEP) * BLOCK

    tl.debug_barrier()  # every thread has read the counters
    tl.store(tokens + row * capacity + step, token)
    tl.store(produced + row, step + 1)
    tl.store(lengths + row, length + 1)
    channels = tl.arange(0, WIDE)
    vector = tl.load(embedding + token.to(tl.int64) * C + channels, channels < C)
    tl.store(x + row * C + channels, vector.to(tl.float32) * embed_scale, channels < C)


def sample_and_embed(
    logits: Tensor,
    settings: Tensor,
    seed: Tensor,
    tokens: Tensor,
    produced: Tensor,
    lengths: Tensor,
    embedding: Tensor,
    embed_scale: float,
    x: Tensor,
) -> None:
    """Append a draw to each row of `tokens`, count it in `produced` and `lengths`, and put its embedding in `x`.

    `settings` holds the temperature, top-k (V for none), top-p (1 for none) and min-p (0 for none).
    """
    (B, V), C = logits.shape, x.shape[1]
    block = min(triton.next_power_of_2(V), 8192)
    _sample[(B,)](
        logits, settings, seed, tokens, produced, lengths, embedding, x, tokens.shape[1], float(embed_scale),
        V, C, block, triton.next_power_of_2(triton.cdiv(V, block)), triton.next_power_of_2(C), len(settings) > 3,
        num_warps=max(block // 512, 1), **overlap.options(x.device, B == 1),
    )  # fmt: skip
