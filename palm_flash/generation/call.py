"""One call of `generate` or `stream`: checking its arguments, and handing it to the loop that serves it."""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from palm_flash.data import chat
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.fast.decode import serve
from palm_flash.generation.loop import ENDED, Chunks, Request, Step, plain_decode, until_ended, until_full
from palm_flash.generation.sampling import Sampling
from palm_flash.generation.text import as_strings, padded, prompt_tokens, until_stopped
from palm_flash.layers.config import MAX_SIZE
from palm_flash.runtime.inputs import check_tokens

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

GPU_CHUNK = 32  # steps between two looks for the end of the rows
STOP_CHUNK = 8  # the same on other devices, where a look for stop strings decodes every row

_warned: weakref.WeakSet = weakref.WeakSet()  # models that have gone past their trained length


class CannotCache(ValueError):
    """The model carries something from token to token that a cache does not hold."""


@dataclass
class Call:
    """The arguments, as `generate` explains them. Once it is built, the prompt is tokens (B, T)."""

    palm: "PaLM"
    sampling: Sampling
    seq_len: Any
    prompt: Any
    max_new_tokens: Any
    mask: Tensor | None
    eos_token: int | Sequence[int] | None
    stop: Any
    generator: torch.Generator | None
    num_samples: int
    finetune_scope: str | None
    disable_lora: bool
    cache: Any
    chunk: int | None

    def __post_init__(self) -> None:
        config, self.device = self.palm.config, device_of(self.palm)
        if not config.causal:
            raise ValueError("only a causal model can generate; this one was built with causal=False")
        if self.prompt is None and isinstance(self.seq_len, str | list | tuple):
            self.seq_len, self.prompt = None, self.seq_len
        if self.num_samples < 1 or (self.chunk is not None and self.chunk < 1):
            raise ValueError(f"num_samples and chunk must be at least 1, not {self.num_samples} and {self.chunk}")
        if self.cache is not None and (self.num_samples > 1 or self.prompt is None):
            raise ValueError("a cache continues one sample of each prompt; give a prompt, and leave out num_samples")
        self.is_text = not isinstance(self.prompt, Tensor | None)
        is_single = isinstance(self.prompt, str) or (isinstance(self.prompt, Tensor) and self.prompt.ndim == 1)
        self.is_flat = is_single and self.num_samples == 1
        self._read_texts()
        ends = self.eos_token if isinstance(self.eos_token, Sequence) else [self.eos_token or 0]
        if not all(0 <= end < config.num_tokens for end in ends):
            raise ValueError(f"eos_token {self.eos_token} is out of range: the model has {config.num_tokens} tokens")
        self.eos_token = self.eos_token if ends else None
        self.new_tokens = self._length()
        self.invented = self.prompt is None
        if self.invented:
            source = self.generator.device if self.generator else self.device
            shape = (self.num_samples, 1)
            self.prompt = torch.randint(config.num_tokens, shape, generator=self.generator, device=source)
            self.new_tokens, self.num_samples = self.new_tokens - 1, 1
        if self.prompt.numel() == 0 or (self.mask is not None and not self.mask.any(dim=-1).all()):
            raise ValueError("a prompt is empty; give every row at least one real token, or pass prompt=None")
        mask = None if self.mask is None else torch.atleast_2d(self.mask)
        # Checked where they are, which for tokens on the CPU spares a wait for the GPU.
        self.prompt, self.mask = check_tokens(torch.atleast_2d(self.prompt), mask, config.num_tokens)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.palm.tokenizer is None:
            raise ValueError("text prompts and stop strings need a tokenizer; set palm.tokenizer, or give token ids")
        return self.palm.tokenizer

    def prompts(self) -> list[list[int]]:
        """The real tokens before each row's new ones."""
        rows = self.prompt if self.mask is None else (row[real] for row, real in zip(self.prompt, self.mask))
        return [[] if self.invented else row.tolist() for row in rows for _ in range(self.num_samples)]

    def pieces(self, logprobs: list[Tensor] | None = None) -> Chunks:
        """The new tokens (B, n), a chunk at a time, with ENDED after each row's end."""
        pieces = until_ended(self._chunks(logprobs), self.eos_token, ENDED)
        if isinstance(self.max_new_tokens, list | tuple):
            limits = torch.tensor(self.max_new_tokens).repeat_interleave(self.num_samples)
            pieces = until_full(pieces, limits.to(self.device))
        if self.stop:
            pieces = until_stopped(pieces, self.tokenizer, self.prompts(), self.stop)
        limit = self.palm.metadata.get("trained_length")
        longest = self.prompt.shape[1] + self.new_tokens + (self.cache.used if self.cache else 0)
        return self._watched(pieces, limit) if limit and longest > limit and self.palm not in _warned else pieces

    def _read_texts(self) -> None:
        self.stop = as_strings(self.stop, "stop")
        if "" in self.stop:
            raise ValueError("a stop string is empty, so it would end every text at once; remove it")
        texts = as_strings(self.prompt, "a prompt that is no tensor") if self.is_text else []
        if self.is_text:
            if not texts or self.mask is not None:
                raise ValueError("give at least one prompt, and pass no mask with text prompts")
            layout = chat.layout_of(self.palm.metadata)
            self.prompt, self.mask = padded([prompt_tokens(self.tokenizer, text, layout) for text in texts])
            self.eos_token = self.tokenizer.stop_tokens if self.eos_token is None else self.eos_token

    def _length(self) -> int:
        if (self.seq_len is None) == (self.max_new_tokens is None):
            raise ValueError("give either max_new_tokens or seq_len, which counts the prompt")
        name = "max_new_tokens" if self.seq_len is None else "seq_len"
        length, counted = getattr(self, name), self.prompt.shape[-1] if self.seq_len and self.prompt is not None else 0
        lengths = length if isinstance(self.max_new_tokens, list | tuple) else [length]
        if lengths is length and (self.prompt is None or len(lengths) != len(torch.atleast_2d(self.prompt))):
            raise ValueError(f"max_new_tokens has {len(lengths)} numbers; give one, or one for each prompt")
        if not all(isinstance(each, int) and counted < each <= MAX_SIZE for each in lengths):
            hint = f" (it counts the prompt's {counted} tokens)" if counted else ""
            raise ValueError(f"{name} must be a whole number from {counted + 1} to {MAX_SIZE}{hint}, not {length!r}")
        return max(lengths) - counted

    def _chunks(self, logprobs: list[Tensor] | None) -> Chunks:
        palm, cache, device = self.palm, self.cache, self.device
        prompt, mask = self.prompt.to(device), None if self.mask is None else self.mask.to(device)
        ahead = GPU_CHUNK if device.type == "cuda" else STOP_CHUNK if self.stop else 1
        chunk = self.chunk or (ahead if cache is None else 1)  # the caller's cache must not run past the end
        request = Request(
            prompt, mask, self.new_tokens, self.num_samples, self.sampling, self.generator, chunk, cache, logprobs
        )
        step = partial(palm.next_logits, finetune_scope=self.finetune_scope, disable_lora=self.disable_lora)

        def plain(step: Step, cached: bool = True) -> Chunks:
            if cache is not None and not cached:
                raise CannotCache("this model cannot go on from a cache; pass the whole text as the prompt")
            return plain_decode(step, cache or (palm.new_cache(len(prompt), request.span) if cached else None), request)

        if self.invented:
            if logprobs is not None:
                logprobs.append(torch.full(prompt.shape, 1 / palm.config.num_tokens, device=device).log())
            yield prompt
        if self.new_tokens:
            adapters = palm.adapters(self.finetune_scope, self.disable_lora)
            yield from serve.decode(palm, adapters, step, request, plain)

    def _watched(self, pieces: Chunks, limit: int) -> Chunks:
        """Warn, once for a model, when a row does pass the trained length. Most rows that may do so end before."""
        lengths = torch.tensor([len(prompt) for prompt in self.prompts()], device=self.device)
        lengths += self.cache.lengths if self.cache else 0
        with closing(pieces):
            for piece in pieces:
                lengths += (piece != ENDED).sum(dim=1)
                if self.palm not in _warned and lengths.max() > limit:
                    _warned.add(self.palm)
                    warnings.warn(
                        f"a text has passed the {limit} tokens that the model was trained at, and may turn to "
                        "nonsense; shorten the prompt or lower max_new_tokens",
                        stacklevel=1,
                    )
                yield piece


def device_of(palm: "PaLM") -> torch.device:
    device = next(palm.token_emb.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device  # an offloaded weight shows as meta
