"""All that lies between a block's two products, for one new token a row. Stands for `layers.block` with a `KVCache`.

Some programs gate the feed-forward columns. The others attend: the G query heads that share a key/value head are G
rows of one product, so the cache is read once. A long cache is split among several programs (Dao et al. 2023,
"Flash-Decoding"), and the last of them to finish merges their parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from palm_flash.fast.decode.kernels import overlap
from palm_flash.fast.decode.kernels.overlap import admit_next, wait
from palm_flash.fast.kernels.rotary import turn_factors


@triton.jit
def _turned(
    heads: tl.tensor, inside: tl.tensor, cos: tl.tensor, sin: tl.tensor, gain: tl.tensor,
    D: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The heads that start at these pointers, after QK norm and rotary."""
    channel = tl.arange(0, D)[None, :]
    partner = (channel + D // 2) % D
    own, other = (
        tl.load(heads + channel, inside, 0.0).to(tl.float32),
        tl.load(heads + partner, inside, 0.0).to(tl.float32),
    )
    if NORM:
        factor = tl.rsqrt(tl.sum(own * own, 1) / D + EPS)[:, None]
        own, other = own * factor * tl.load(gain + channel), other * factor * tl.load(gain + partner)
    return (own * cos + tl.where(channel < D // 2, -other, other) * sin).to(heads.dtype.element_ty)


@triton.jit
def _fold_in(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, real: tl.tensor, top: tl.tensor, mass: tl.tensor,
    total: tl.tensor, scale: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    scores = tl.where(real[None, :], tl.dot(q, tl.trans(keys), input_precision="ieee") * scale, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    total = tl.dot(weights.to(q.dtype), values, total * fade[:, None], input_precision="ieee")
    return new_top, mass * fade + tl.sum(weights, 1), total


@triton.jit
def _between(
    proj: tl.tensor, hidden: tl.tensor, keys: tl.tensor, values: tl.tensor, lengths: tl.tensor, table: tl.tensor,
    gain: tl.tensor, parts: tl.tensor, arrivals: tl.tensor, capacity: int, K: tl.constexpr,
    G: tl.constexpr, D: tl.constexpr, F: tl.constexpr, EPS: tl.constexpr, NORM: tl.constexpr, HEADS: tl.constexpr,
    SPLITS: tl.constexpr, KEYS: tl.constexpr, GATED: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP and not AHEAD)
    admit_next(OVERLAP)
    H: tl.constexpr = K * G
    job, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, group = job // K, tl.program_id(0) % K
    proj += row * ((H + 2 * K) * D + 2 * F)
    hidden += row * (H * D + F)
    if split >= SPLITS:
        columns = ((split - SPLITS) * K + group) * GATED + tl.arange(0, GATED)
        value = tl.load(proj + (H + 2 * K) * D + columns, columns < F).to(tl.float32)
        gate = tl.load(proj + (H + 2 * K) * D + F + columns, columns < F).to(tl.float32)
        tl.store(hidden + H * D + columns, value * gate * tl.sigmoid(gate), columns < F)
    else:
        head, channel = tl.arange(0, HEADS), tl.arange(0, D)[None, :]
        length = tl.load(lengths + row)
        first_slot = (row * capacity * K + group) * D + channel
        row_keys, row_values = keys + first_slot, values + first_slot
        turns = table + length * (3 * D // 2) + channel % (D // 2)
        q_cos, q_sin = turn_factors(turns, channel < D, False, D)
        k_cos, k_sin = turn_factors(turns, channel < D, True, D)
        if AHEAD:  # all this was written before the projection began
            first = split * KEYS + tl.arange(0, KEYS)
            first_keys = tl.load(row_keys + first[:, None] * (K * D), first[:, None] < length, 0.0)
            first_values = tl.load(row_values + first[:, None] * (K * D), first[:, None] < length, 0.0)
            wait(OVERLAP)
        q = _turned(proj + (group * G + head[:, None]) * D, head[:, None] < G, q_cos, q_sin, gain, D, EPS, NORM)
        k = _turned(proj + (H + group) * D, channel < D, k_cos, k_sin, gain + D, D, EPS, NORM)
        v = tl.load(proj + (H + K + group) * D + channel)
        if split == 0:
            tl.store(row_keys + length * (K * D), k)
            tl.store(row_values + length * (K * D), v)

        # An online softmax. The first program starts from the new token, the others from nothing.
        scale: tl.constexpr = D**-0.5
        top = tl.where(split == 0, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale, -1e30)
        mass = tl.where(split == 0, tl.full((HEADS,), 1.0, tl.float32), 0.0)
        total = mass[:, None] * v.to(tl.float32)
        if AHEAD:
            top, mass, total = _fold_in(q, first_keys, first_values, first < length, top, mass, total, scale)
        for start in range((split + SPLITS * AHEAD) * KEYS, length, SPLITS * KEYS):
            slot = start + tl.arange(0, KEYS)
            old_keys = tl.load(row_keys + slot[:, None] * (K * D), slot[:, None] < length, 0.0)
            old_values = tl.load(row_values + slot[:, None] * (K * D), slot[:, None] < length, 0.0)
            top, mass, total = _fold_in(q, old_keys, old_values, slot < length, top, mass, total, scale)

        out, is_head = hidden + (group * G + head[:, None]) * D + channel, head[:, None] < G
        if SPLITS == 1:
            tl.store(out, total / mass[:, None], is_head)
        else:
            # A part is, for each head, D channels of output and then its log-sum-exp.
            row_parts = parts + (job * SPLITS * G + head[:, None]) * (D + 16)
            mass = tl.maximum(mass, 1.0)[:, None]
            tl.store(row_parts + split * G * (D + 16) + channel, total / mass, is_head)
            tl.store(row_parts + split * G * (D + 16) + D, top[:, None] + tl.log(mass), is_head)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + job, 1) == SPLITS - 1:
                tl.store(arrivals + job, 0)
                each = tl.arange(0, SPLITS)[None, :] * G * (D + 16)
                log_sums = tl.load(row_parts + each + D, is_head, 0.0, cache_modifier=".cg")
                highest = tl.max(log_sums, 1)[:, None]
                merged = tl.zeros((HEADS, D), tl.float32)
                for part in tl.static_range(SPLITS):
                    at = row_parts + part * G * (D + 16)
                    share = tl.exp(tl.load(at + D, is_head, 0.0, cache_modifier=".cg") - highest)
                    merged += share * tl.load(at + channel, is_head, 0.0, cache_modifier=".cg")
                tl.store(out, merged / tl.sum(tl.exp(log_sums - highest), 1)[:, None], is_head)


def scratch(batch: int, capacity: int, H: int, D: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Room for the parts of a split cache, and a counter of the programs that have finished each row.

    With K key/value heads, each row counts as K rows of H / K heads.
    """
    keys_each = 256 if batch <= 8 else 1024  # with fewer, merging costs more than splitting saves
    splits = min(max(capacity // keys_each, 1), max(128 // batch, 1), 32)
    parts = torch.zeros(batch, 1 << splits.bit_length() - 1, H, D + 16, device=device, dtype=torch.float32)
    return parts, torch.zeros(batch, dtype=torch.int32, device=device)


def attend_and_gate(
    proj: Tensor, hidden: Tensor, store: Tensor, lengths: Tensor, table: Tensor, gain: Tensor | None, eps: float,
    parts: Tensor, arrivals: Tensor, gates: bool = True,
) -> None:  # fmt: skip
    """Fill `hidden` from `proj`, and append each row's keys and values to `store` (2, B, capacity, K x D).

    Without `gates`, the feed-forward columns are left to a kernel that runs beside this one.
    """
    (_, B, capacity, width), (jobs, splits, G, _) = store.shape, parts.shape
    K = jobs // B
    D, F = width // K, hidden.shape[1] - G * width
    keys = max(min(128, _tile_bytes(proj.device, store.itemsize) // (D * store.itemsize)), 16)
    # A few rows want many small programs, which start sooner. Many rows fill the GPU anyway, and want one wave.
    gated, warps, stages = (1024, 4, 2) if jobs <= 8 or G > 32 else (2048, 4, 3) if F <= 2048 * K else (8192, 8, 3)
    gated = min(gated, triton.next_power_of_2(max(F, 16)))
    _between[(jobs, splits + gates * triton.cdiv(F, gated * K))](
        proj, hidden, store[0], store[1], lengths, table, table if gain is None else gain, parts, arrivals, capacity,
        K, G, D, F, eps, gain is not None, max(triton.next_power_of_2(G), 16), splits, keys, gated, int(not gates),
        num_warps=warps, num_stages=stages, **overlap.options(proj.device),
    )  # fmt: skip


def _tile_bytes(device: torch.device, itemsize: int) -> int:
    """Of keys in one tile. Several tiles of keys and values are in flight, and most GPUs have 100 KB for them."""
    roomy = device.type == "cuda" and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))
    return 32768 if roomy and itemsize == 2 else 8192
