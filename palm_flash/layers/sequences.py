"""How a batch's tokens stand while they pass through the blocks: their order, their positions, and what each reads.

The blocks know none of this. They get their attention as a function.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.attention import attend, ring_attention, shard_positions
from palm_flash.attention.packed import packed_attention
from palm_flash.layers.block import Attention
from palm_flash.layers.cache import KVCache
from palm_flash.runtime.inputs import real_first, reorder

if TYPE_CHECKING:
    from palm_flash.palm import PaLM


def arrange(palm: "PaLM", tokens: Tensor, mask: Tensor | None, cache: KVCache | None, ring: Any, packed: Any) -> "Rows":
    if ring is not None:
        if mask is not None or cache is not None or (palm.config.attn_dropout and palm.training):
            raise ValueError("a ring takes no mask, cache or attention dropout; pad on the right, or use no ring")
        return RingRows(palm, tokens, ring)
    if packed is not None:
        if mask is None or cache is not None or not palm.config.causal:
            raise ValueError("packing needs a causal model, a mask with its padding on the right, and no cache")
        return PackedRows(palm, mask, Packing(packed) if isinstance(packed, int) else packed)
    if cache is not None and not palm.config.causal:
        raise ValueError("a cache needs a causal model, and this one was built with causal=False")
    return Rows(palm, tokens, mask) if cache is None else CachedRows(palm, tokens, mask, cache)


class Rows:
    """Each row is a text. Its padding moves to the right, where a causal model needs no mask to ignore it."""

    def __init__(self, palm: "PaLM", tokens: Tensor, mask: Tensor | None) -> None:
        config = palm.config
        self.order = None if mask is None else real_first(mask)
        self.mask = None if mask is None else self.gather(mask)
        self.span = tokens.shape[1]  # no position reaches it
        self.positions = torch.arange(self.span, device=tokens.device)
        self.options: dict[str, Any] = {
            "causal": config.causal,
            "mask": None if config.causal else self.mask,
            "dropout": config.attn_dropout if palm.training else 0.0,
            "backend": config.attn_backend if config.flash_attn else "reference",
            "fixed_shapes": palm.fixed_shapes,
        }

    def gather(self, x: Tensor) -> Tensor:
        """From the caller's order to the blocks'."""
        return x if self.order is None else reorder(x, self.order)

    def scatter(self, x: Tensor) -> Tensor:
        """And back."""
        return x if self.order is None else reorder(x, self.order.argsort(dim=1))

    def attention(self, layer: int) -> Attention:
        return partial(attend, **self.options)


class CachedRows(Rows):
    """Each row goes on from the text whose keys and values are in the cache."""

    def __init__(self, palm: "PaLM", tokens: Tensor, mask: Tensor | None, cache: KVCache) -> None:
        super().__init__(palm, tokens, mask)
        has_history = cache.has_history
        self.cache, self.positions, self.span = cache, cache.advance(tokens, self.mask), cache.capacity
        self.options |= {"mask": cache.mask if has_history else None, "fixed_shapes": False}

    def attention(self, layer: int) -> Attention:
        return self.cache.with_history(super().attention(layer), layer)


class RingRows(Rows):
    """The tokens are this process's `shard_sequence` of rows that a group of processes shares."""

    def __init__(self, palm: "PaLM", tokens: Tensor, group: Any) -> None:
        super().__init__(palm, tokens, None)
        self.span = tokens.shape[1] * group.size()
        self.positions = shard_positions(self.span, group=group, device=tokens.device)
        self.options = {"causal": palm.config.causal, "group": group, "fixed_shapes": palm.fixed_shapes}

    def attention(self, layer: int) -> Attention:
        def attention(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
            if window is not None:
                raise ValueError("ring attention takes no window; leave context_parallel at 1")
            return ring_attention(q, k, v, **self.options, compare_ranks=False)

        return attention


class Packing(NamedTuple):
    size: int  # at least the count of real tokens, less those that are shared
    shared: Tensor | None = None  # (B,): how many of a row's first tokens are also those of the row before it


class PackedRows(Rows):
    """The rows stand end to end as one row, and none reads another. No work is spent on padding.

    Rows in succession that share their start, such as the answers to one prompt, hold it once and all read it.
    Slots that are left over form texts of their own, which nothing reads.
    """

    def __init__(self, palm: "PaLM", mask: Tensor, packing: Packing) -> None:
        super().__init__(palm, mask, None)
        (B, T), size, device = mask.shape, packing.size, mask.device
        shared = mask.new_zeros(B, dtype=torch.int64) if packing.shared is None else packing.shared
        own, spare = mask.sum(dim=1) - shared, -(-size // T)
        self.starts = F.pad(F.pad(own, (0, spare), value=T).cumsum(dim=0).clamp(max=size), (1, 0))
        self.shared, rows = F.pad(shared, (0, spare)), torch.arange(B + spare, device=device)
        self.leaders = rows.where(self.shared == 0, 0).cummax(dim=0).values
        row, place = _locate(self.starts, size)
        self.positions = place + self.shared[row]
        self.index = row.clamp(max=B - 1) * T + self.positions
        self.slots = self._slot(rows[:B, None], torch.arange(T, device=device)) % size
        self.options = {"starts": self.starts.int(), "longest": T, "dropout": self.options["dropout"]}
        if packing.shared is not None:  # keys are small, so each row gets a copy of those that it shares
            key_starts = self.starts + F.pad(self.shared.cumsum(dim=0), (1, 0))
            row, place = _locate(key_starts, size + B * T)
            keys = self._slot(row.clamp(max=B + spare - 1), place) % size, (row < B + spare)[:, None], key_starts.int()
            self.options["keys"] = keys

    def gather(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.index)[None]

    def scatter(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)

    def attention(self, layer: int) -> Attention:
        return partial(packed_attention, **self.options)

    def _slot(self, row: Tensor, position: Tensor) -> Tensor:
        shared = self.shared[row]
        return position + torch.where(position < shared, self.starts[self.leaders[row]], self.starts[row] - shared)


def _locate(starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` slots, the text that it belongs to and its place there."""
    slots = torch.arange(count, device=starts.device)
    text = torch.searchsorted(starts[1:], slots, right=True)
    return text, slots - starts[text]
