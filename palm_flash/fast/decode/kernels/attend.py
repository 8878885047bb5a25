"""One new token a row attends to a cache of fixed size. Stands for `KVCache.with_history`, in an edited model's step.

It is a PyTorch operator, so that the compiler can fuse the model's own code around it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, lengths: tl.tensor, out: tl.tensor,
    capacity: int, H: tl.constexpr, K: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, channel = head // (H // K), tl.arange(0, WIDE)[None, :]
    inside, length = channel < D, tl.load(lengths + row)
    first_slot, new = (row * capacity * K + group) * D + channel, (row * K + group) * D + channel
    keys, values = keys + first_slot, values + first_slot
    query = tl.load(q + (row * H + head) * D + channel, inside, 0.0).to(tl.float32) * D**-0.5
    key, value = tl.load(k + new, inside, 0.0), tl.load(v + new, inside, 0.0)
    if head % (H // K) == 0:
        tl.store(keys + length * (K * D), key, inside)
        tl.store(values + length * (K * D), value, inside)
    top, mass, total = tl.sum(query * key.to(tl.float32)), 1.0, value.to(tl.float32)  # an online softmax
    first = 0
    if WINDOW > 0:
        first = tl.maximum(length - (WINDOW - 1), 0)
    for start in range(first, length, KEYS):
        slot = start + tl.arange(0, KEYS)[:, None]
        old_keys = tl.load(keys + slot * (K * D), inside & (slot < length), 0.0).to(tl.float32)
        old_values = tl.load(values + slot * (K * D), inside & (slot < length), 0.0).to(tl.float32)
        scores = tl.where(slot < length, tl.sum(old_keys * query, 1)[:, None], float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        mass, total = mass * fade + tl.sum(weights), total * fade + tl.sum(weights * old_values, 0)[None, :]
        top = new_top
    tl.store(out + (row * H + head) * D + channel, total / mass, inside)


@torch.library.custom_op("palm_flash::append_and_attend", mutates_args=())
def append_and_attend(q: Tensor, k: Tensor, v: Tensor, store: Tensor, lengths: Tensor, window: int) -> Tensor:
    """q is (B, H, 1, D). k and v (B, K, 1, D) go into `store` (2, B, capacity, K x D) at each row's length.

    A `window` over 0 is the most keys to read, the new one included.
    The compiler is not told of that write. Nothing else in a block reads the cache, and it would copy all of it.
    """
    (_, B, capacity, width), H, K, D = store.shape, q.shape[1], k.shape[1], q.shape[-1]
    if q.shape != (B, H, 1, D) or k.shape != (B, K, 1, D) or v.shape != k.shape or K * D != width or H % K:
        raise ValueError(f"the cache holds keys of {width} values a token, which cannot take {tuple(k.shape)}")
    out, wide = q.new_empty(q.shape), triton.next_power_of_2(D)
    new = q.contiguous(), k.contiguous(), v.contiguous()
    keys = max(32768 // wide, 1)
    _attend[(B, H)](*new, store[0], store[1], lengths, out, capacity, H, K, D, wide, keys, window, num_warps=16)
    return out


@append_and_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, store: Tensor, lengths: Tensor, window: int) -> Tensor:
    return q.new_empty(q.shape)
