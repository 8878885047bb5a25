"""Decoding with the model's own code, for one that was edited: its step, compiled and replayed as a CUDA graph.

The graph is recorded anew for each call, so it holds nothing stale, whatever has changed in between.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.fast import graphs
from palm_flash.fast.decode.decoder import Buffers
from palm_flash.layers.block import Attention
from palm_flash.layers.cache import KVCache
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.rotary import rotary_table


@dataclass
class StaticCache(KVCache):
    """A cache for one more token a row. The rows' lengths stay on the device, so each step has the same shapes."""

    compiles: bool = False  # asks the chooser to compile the blocks
    span: int = 0
    table: Tensor | None = None

    @property
    def capacity(self) -> int:
        return self.span

    def advance(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        return self.lengths[:, None]

    def with_history(self, attention: Attention, layer: int) -> Attention:
        return functools.partial(_attend, self.store[layer], self.lengths)

    def rotary_rows(self, config: PaLMConfig, positions: Tensor, span: int, dtype: torch.dtype) -> Tensor:
        """`rotary_table` for positions (B, 1), as one look-up in place of a dozen kernels."""
        if self.table is None:
            self.table = rotary_table(config, torch.arange(span, device=positions.device), span, dtype)
        return self.table.index_select(0, positions[:, 0])[:, None]


def _attend(store: Tensor, lengths: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    from palm_flash.fast.decode.kernels.attend import append_and_attend

    return append_and_attend(q, k, v, store, lengths, window or 0)


class OwnDecoder(Buffers):
    def start(self, palm: nn.Module, step: Callable[..., Tensor], request: Any, compiles: bool) -> None:
        """Run the prompts, and draw the first tokens."""
        self.read_request(step, request)
        self.begin(request)
        # The model embeds its own tokens. So the sampler gets a table in which each token stands for its id.
        self.ids = torch.arange(self.config.num_tokens, device=self.x.device)[:, None]
        self.token = self.ids.new_zeros(len(self.x), 1)
        self.draw(self.ids, self.token, scale=1.0)
        self.palm, self.next_logits = palm, step
        self.cache = StaticCache(self.store, self.lengths, span=request.capacity, compiles=compiles)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.eager_steps = 0

    def advance(self, count: int) -> None:
        """That many more tokens for every row. The first step compiles, and the second is watched."""
        for _ in range(count):
            if self.graph is not None:
                self.graph.replay()
                continue
            self.eager_steps += 1
            if self.eager_steps != 2:
                with graphs.recording_stream():
                    self._step()
            elif graphs.watched(self._step, [self.palm]) is None:
                self.graph = graphs.capture(self._step)[0]

    def _step(self) -> None:
        self.logits.copy_(self.next_logits(self.token, None, self.cache))
        self.draw(self.ids, self.token, scale=1.0)
