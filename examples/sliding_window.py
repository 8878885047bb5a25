"""Sliding-window attention (Beltagy et al. 2020): each token reads only the latest `window` tokens, itself included.

    palm-flash pretrain --preset tiny --model-class examples.sliding_window:SlidingPaLM --window 32 --out runs/window

Each block reaches one window further back, so the model as a whole still sees far beyond it.
"""

from dataclasses import dataclass
from functools import partial

from palm_flash import PaLM, PaLMConfig, ParallelBlock


@dataclass(frozen=True)
class SlidingConfig(PaLMConfig):
    window: int = 256
    """How many tokens each token reads."""


class SlidingBlock(ParallelBlock):
    def forward(self, x, rotary, attention, adapter=None):
        # `attention` knows about padding and the key/value cache, so the window holds in generation too.
        return super().forward(x, rotary, partial(attention, window=self.config.window), adapter)


class SlidingPaLM(PaLM):
    config_class = SlidingConfig
    block_class = SlidingBlock
