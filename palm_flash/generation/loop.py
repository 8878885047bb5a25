"""The decode loop: one pass over the prompt, then one token at a time against the cache."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from palm_flash.generation.sampling import Sampling, sample
from palm_flash.layers.cache import KVCache

# (tokens, mask, cache) -> the logits (B, V) that follow each row's last real token
Step = Callable[[Tensor, Tensor | None, KVCache | None], Tensor]
Chunks = Generator[Tensor, None, None]  # new tokens (B, n), a few columns at a time
ENDED = -1  # stands after a row's end, until the caller's pad value takes its place


@dataclass(frozen=True)
class Request:
    prompt: Tensor
    mask: Tensor | None
    new_tokens: int
    samples: int  # for each prompt
    sampling: Sampling
    generator: torch.Generator | None
    chunk: int  # steps between two looks at the tokens; on a GPU, a look is a wait
    cache: KVCache | None = None  # the caller's, which holds the text before the prompt
    logprobs: list[Tensor] | None = None  # if given, it receives those of each chunk's tokens

    @property
    def span(self) -> int:
        return self.prompt.shape[1] + self.new_tokens

    @property
    def history(self) -> int:
        return 0 if self.cache is None else self.cache.used

    @property
    def capacity(self) -> int:
        return self.span if self.cache is None else self.cache.capacity

    def seen(self, num_tokens: int) -> Tensor:
        """(rows, V): True at the tokens of each row's prompt."""
        tokens = self.prompt if self.mask is None else self.prompt.where(self.mask, num_tokens)
        seen = tokens.new_zeros(len(tokens), num_tokens + 1, dtype=torch.bool).scatter_(1, tokens, True)
        return seen[:, :num_tokens].repeat_interleave(self.samples, dim=0)


def plain_decode(step: Step, cache: KVCache | None, request: Request) -> Chunks:
    """With no cache, every token takes a full pass over the text so far."""
    text, mask, sampling, samples = request.prompt, request.mask, request.sampling, request.samples
    logits = step(text, mask, cache)
    if samples > 1:
        logits, text = logits.repeat_interleave(samples, dim=0), text.repeat_interleave(samples, dim=0)
        mask, cache = (
            None if mask is None else mask.repeat_interleave(samples, dim=0),
            cache and cache.repeated(samples),
        )
    seen = None if sampling.repetition_penalty == 1 else request.seen(logits.shape[1]).to(logits.device)
    chunk, logprobs = [], []
    for count in range(1, request.new_tokens + 1):
        scores = logits if seen is None else sampling.penalized(logits, seen, sampling.repetition_penalty)
        token = sample(scores, sampling, request.generator)
        chunk.append(token)
        if seen is not None:
            seen.scatter_(1, token, True)
        if request.logprobs is not None:
            logprobs.append(logits.float().log_softmax(dim=1).gather(1, token))
        if count % request.chunk == 0 or count == request.new_tokens:
            if request.logprobs is not None:
                request.logprobs.append(torch.cat(logprobs, dim=1))
            yield torch.cat(chunk, dim=1)
            chunk, logprobs = [], []
        if count < request.new_tokens and cache is not None:
            logits = step(token, None, cache)
        elif count < request.new_tokens:
            text, mask = torch.cat((text, token), dim=1), None if mask is None else F.pad(mask, (0, 1), value=True)
            logits = step(text, mask, None)


def until_ended(chunks: Chunks, eos_token: int | Sequence[int] | None, pad_value: int) -> Chunks:
    """Put `pad_value` after each row's end token, and stop at the last row's."""
    with closing(chunks):
        if eos_token is None:
            yield from chunks
            return
        ended = None
        for chunk in chunks:
            real = up_to_end(chunk, eos_token) if ended is None else up_to_end(chunk, eos_token) & ~ended
            ended = (~real | _is_end(chunk, eos_token))[:, -1:]
            if ended.all():
                yield chunk.where(real, pad_value)[:, : int(real.sum(dim=1).max())]
                return
            yield chunk.where(real, pad_value)


def until_full(chunks: Chunks, limits: Tensor) -> Chunks:
    """End each row once it has its own number of tokens, `limits` (B,)."""
    room = limits[:, None]
    with closing(chunks):
        for chunk in chunks:
            real = (chunk != ENDED) & (torch.arange(chunk.shape[1], device=chunk.device) < room)
            if width := int(real.sum(dim=1).max()):
                yield chunk.where(real, ENDED)[:, :width]
            if width < chunk.shape[1]:
                return
            room = room - width


def up_to_end(tokens: Tensor, eos_token: int | Sequence[int] | None) -> Tensor:
    """The mask of generated tokens (B, n): True up to and including each row's first end token."""
    if eos_token is None:
        return torch.ones_like(tokens, dtype=torch.bool)
    is_end = _is_end(tokens, eos_token)
    return is_end.cumsum(dim=1) - is_end.long() == 0


def _is_end(tokens: Tensor, eos_token: int | Sequence[int]) -> Tensor:
    if not isinstance(eos_token, Sequence):
        return tokens == eos_token
    return torch.stack([tokens == end for end in eos_token]).any(dim=0)
