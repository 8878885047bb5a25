"""The decode loop: one pass over the prompt, then one token at a time against the cache."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from palm_flash.generation.sampling import Sampling, sample
from palm_flash.layers.cache import KVCache

# (tokens, mask, cache) -> the logits (B, V) that follow each row's last real token
Step = Callable[[Tensor, Tensor | None, KVCache], Tensor]
Chunks = Generator[Tensor, None, None]  # new tokens (B, n), a few columns at a time


@dataclass(frozen=True)
class Request:
    prompt: Tensor
    mask: Tensor | None
    new_tokens: int
    samples: int  # for each prompt
    sampling: Sampling
    generator: torch.Generator | None
    chunk: int  # steps between two looks at the tokens; on a GPU, a look is a wait

    @property
    def span(self) -> int:
        return self.prompt.shape[1] + self.new_tokens


def plain_decode(step: Step, cache: KVCache, request: Request) -> Chunks:
    logits = step(request.prompt, request.mask, cache)
    if request.samples > 1:
        logits, cache = logits.repeat_interleave(request.samples, dim=0), cache.repeated(request.samples)
    chunk = []
    for count in range(1, request.new_tokens + 1):
        token = sample(logits, request.sampling, request.generator)
        chunk.append(token)
        if count % request.chunk == 0 or count == request.new_tokens:
            yield torch.cat(chunk, dim=1)
            chunk = []
        if count < request.new_tokens:
            logits = step(token, None, cache)


def until_ended(chunks: Chunks, eos_token: int | None, pad_value: int) -> Chunks:
    """Put `pad_value` after each row's end token, and stop at the last row's."""
    with closing(chunks):
        if eos_token is None:
            yield from chunks
            return
        ended = None
        for chunk in chunks:
            real = up_to_end(chunk, eos_token) if ended is None else up_to_end(chunk, eos_token) & ~ended
            ended = (~real | (chunk == eos_token))[:, -1:]
            if ended.all():
                yield chunk.where(real, pad_value)[:, : int(real.sum(dim=1).max())]
                return
            yield chunk.where(real, pad_value)


def up_to_end(tokens: Tensor, eos_token: int | None) -> Tensor:
    """The mask of generated tokens (B, n): True up to and including each row's first end token."""
    if eos_token is None:
        return torch.ones_like(tokens, dtype=torch.bool)
    is_end = tokens == eos_token
    return is_end.cumsum(dim=1) - is_end.long() == 0
