"""`generate` and `stream`: checking a request, and choosing the loop that serves it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.generation import graph
from palm_flash.generation.loop import Chunks, Request, plain_decode, until_ended
from palm_flash.generation.sampling import Sampling
from palm_flash.layers.cache import KVCache
from palm_flash.layers.config import MAX_SIZE, PaLMConfig
from palm_flash.layers.inputs import check_tokens
from palm_flash.layers.lora import Adapter
from palm_flash.layers.norm import compute_dtype

GPU_CHUNK = 32  # steps between two looks for the end token


class Generating(nn.Module, ABC):
    """The part of `PaLM` that samples."""

    config: PaLMConfig
    token_emb: nn.Embedding
    layers: Any
    norm: Any

    @abstractmethod
    def adapters(self, finetune_scope: str | None = None, disable_lora: bool = False) -> Sequence[Adapter | None]: ...

    @abstractmethod
    def next_logits(self, tokens: Tensor, mask: Tensor | None, cache: KVCache, **lora: Any) -> Tensor: ...

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty cache for `capacity` tokens a row, to pass to the model with each further piece of a text."""
        weight, config = self.token_emb.weight, self.config
        device = torch.device("cpu") if weight.is_meta else weight.device  # an offloaded weight shows as meta
        shape = (config.depth, 2, batch, capacity, config.dim_head)
        store = torch.zeros(shape, dtype=compute_dtype(weight, device), device=device)
        return KVCache(store, torch.zeros(batch, dtype=torch.int64, device=device))

    def decode_weights(self) -> graph.Weights:
        layers = [graph.Layer(b.norm.weight, b.proj_in.weight, b.qk_gain, b.proj_out.weight) for b in self.layers]
        return graph.Weights(self.token_emb.weight, layers, self.norm.weight)

    def generate(self, seq_len: int | None = None, prompt: Tensor | None = None, **options: Any) -> Tensor:
        """New tokens (B, n), or (n,) for a 1-D prompt. It takes the options of `stream`.

        With `eos_token`, a row keeps its end token and has `pad_value` after it, and n is the longest row's length.
        """
        options.setdefault("chunk", GPU_CHUNK if self.token_emb.weight.is_cuda else 1)
        return torch.cat(list(self.stream(seq_len, prompt, **options)), dim=-1)

    @torch.no_grad()
    def stream(
        self,
        seq_len: int | None = None,
        prompt: Tensor | None = None,
        *,
        max_new_tokens: int | None = None,
        mask: Tensor | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token: int | None = None,
        pad_value: int = 0,
        generator: torch.Generator | None = None,
        num_samples: int = 1,
        finetune_scope: str | None = None,
        disable_lora: bool = False,
        chunk: int = 1,
    ) -> Chunks:
        """Yield new tokens as they come, `chunk` columns at a time. Dropout is off, and temperature 0 is greedy.

        Give `max_new_tokens`, or `seq_len`, which counts the prompt too. `mask` marks the real tokens of prompts of
        unequal length. With no prompt, the first new token is random. `num_samples` gives that many rows for each
        prompt, next to each other, from one pass over it.
        """
        config = self.config
        if not config.causal:
            raise ValueError("only a causal model can generate; this one was built with causal=False")
        if eos_token is not None and not 0 <= eos_token < config.num_tokens:
            raise ValueError(f"eos_token {eos_token} is out of range: the model has {config.num_tokens} tokens")
        if num_samples < 1 or chunk < 1:
            raise ValueError(f"num_samples and chunk must be at least 1, not {num_samples} and {chunk}")
        sampling = Sampling(temperature, top_k, top_p)
        new_tokens = _new_tokens(seq_len, max_new_tokens, 0 if prompt is None else prompt.shape[-1])
        flat, device = prompt is not None and prompt.ndim == 1 and num_samples == 1, self.new_cache(0, 0).store.device
        if invented := prompt is None:
            source = generator.device if generator else device
            prompt = torch.randint(config.num_tokens, (num_samples, 1), generator=generator, device=source)
            new_tokens, num_samples = new_tokens - 1, 1
        assert prompt is not None
        if prompt.numel() == 0 or (mask is not None and not mask.any(dim=-1).all()):
            raise ValueError("a prompt is empty; give every row at least one real token, or pass prompt=None")
        mask = None if mask is None else torch.atleast_2d(mask)
        prompt, mask = check_tokens(torch.atleast_2d(prompt).to(device), mask, config.num_tokens)
        request = Request(prompt, mask, new_tokens, num_samples, sampling, generator, chunk)
        step = partial(self.next_logits, finetune_scope=finetune_scope, disable_lora=disable_lora)

        def chunks() -> Chunks:
            if invented:
                yield prompt
            if graph.applies(self, config, request):
                weights, adapters = self.decode_weights(), self.adapters(finetune_scope, disable_lora)
                yield from graph.graph_decode(self, config, weights, adapters, step, request)
            else:
                yield from plain_decode(step, self.new_cache(len(prompt), request.span), request)

        with evaluating(self), closing(until_ended(chunks(), eos_token, pad_value)) as pieces:
            for piece in pieces:
                yield piece[0] if flat else piece


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, and afterwards give each module the mode it had."""
    was_training = [module for module in model.modules() if module.training]
    for module in was_training:
        module.training = False
    try:
        yield
    finally:
        for module in was_training:
            module.training = True
        # Autocast keeps its casts of weights. Made without gradients and reused with them, they would cut the graph.
        torch.clear_autocast_cache()


def _new_tokens(seq_len: int | None, max_new_tokens: int | None, prompt_length: int) -> int:
    if (seq_len is None) == (max_new_tokens is None):
        raise ValueError("give either max_new_tokens or seq_len, which counts the prompt")
    name, length, least = (
        ("max_new_tokens", max_new_tokens, 1) if seq_len is None else ("seq_len", seq_len, prompt_length + 1)
    )
    if not isinstance(length, int) or not least <= length <= MAX_SIZE:
        hint = f" (it counts the prompt's {prompt_length} tokens)" if least > 1 else ""
        raise ValueError(f"{name} must be a whole number from {least} to {MAX_SIZE}{hint}, not {length!r}")
    return length - least + 1
