"""The keys and values of the tokens seen so far. One key/value head makes it H times smaller than usual."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from palm_flash.layers.block import Attention


@dataclass
class KVCache:
    """Preallocated, and filled from the left by `palm(tokens, cache=cache)`. `palm.new_cache` makes one."""

    store: Tensor  # (depth, 2, B, capacity, K x D): keys, then values
    lengths: Tensor  # (B,) real tokens in each row, on the device
    used: int = 0  # slots, padding included
    mask: Tensor | None = None  # (B, used), once any of them is padding

    @property
    def capacity(self) -> int:
        return self.store.shape[3]

    @property
    def has_history(self) -> bool:
        return self.used > 0

    def advance(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Reserve slots for right-padded tokens (B, T), and return their positions: (T,), or (B, T) if rows differ."""
        B, T = tokens.shape
        if len(self.lengths) != B or self.used + T > self.capacity:
            room = f"{len(self.lengths)} rows with room for {self.capacity - self.used} more tokens"
            raise ValueError(f"the cache has {room}, which cannot take tokens of shape {(B, T)}")
        positions = torch.arange(T, device=tokens.device)
        positions = positions + (self.used if self.mask is None else self.lengths[:, None])
        if mask is not None or self.mask is not None:
            real = torch.ones(B, self.used + T, dtype=torch.bool, device=tokens.device)
            real[:, : self.used] = True if self.mask is None else self.mask
            real[:, self.used :] = True if mask is None else mask
            self.mask = real
        self.lengths = self.lengths + (T if mask is None else mask.sum(dim=1))
        self.used += T
        return positions

    def with_history(self, attention: Attention, layer: int) -> Attention:
        """`attention` with this layer's earlier keys and values in front of the new ones, which it stores."""

        def cached(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            keys, values = self.store[layer, :, :, : self.used].unflatten(3, (k.shape[1], -1)).transpose(2, 3)
            start = self.used - k.shape[2]
            keys[:, :, start:], values[:, :, start:] = k.detach(), v.detach()
            if start == 0:
                return attention(q, k, v, **options)
            return attention(q, keys.to(q), values.to(q), **options)

        return cached

    def repeated(self, times: int) -> "KVCache":
        """Each row `times` times in a row: several samples then share one pass over their prompt."""
        mask = None if self.mask is None else self.mask.repeat_interleave(times, dim=0)
        store, lengths = self.store.repeat_interleave(times, dim=2), self.lengths.repeat_interleave(times)
        return replace(self, store=store, lengths=lengths, mask=mask)
