"""`PaLM.generate` and `PaLM.stream`, on tokens or on text."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from palm_flash.generation.call import Call
from palm_flash.generation.loop import ENDED, Chunks
from palm_flash.generation.sampling import Sampling
from palm_flash.generation.text import Texts, completion, stream_text
from palm_flash.layers.cache import KVCache
from palm_flash.runtime.modules import evaluating

if TYPE_CHECKING:
    from palm_flash.palm import PaLM


@torch.no_grad()
def generate(
    palm: "PaLM", seq_len: int | Texts | None = None, prompt: Tensor | Texts | None = None, *,
    max_new_tokens: int | Sequence[int] | None = None, mask: Tensor | None = None,
    temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None,
    repetition_penalty: float = 1.0, eos_token: int | Sequence[int] | None = None, stop: Texts | None = None,
    pad_value: int = 0, generator: torch.Generator | None = None, num_samples: int = 1,
    finetune_scope: str | None = None, disable_lora: bool = False, cache: KVCache | None = None,
    chunk: int | None = None, return_logprobs: bool = False,
) -> Any:  # fmt: skip
    """New tokens (B, n), or (n,) for a 1-D prompt. Dropout is off, and temperature 0 is greedy.

    Give `max_new_tokens`, for all prompts or for each, or `seq_len`, which counts the prompt too. `mask` marks the
    real tokens of prompts of unequal length. With no prompt, the first new token is random. `num_samples` gives
    that many rows for each prompt, next to each other, from one pass over it. A row ends with an `eos_token`, or
    with the token that completes a `stop` string, and has `pad_value` after it; n is the longest row's length.

    A string as the prompt gives a string, and a list gives a list: the new text, up to the tokenizer's end token
    and without the stop string. Text may also stand first, as in `generate("Once", max_new_tokens=9)`.

    `return_logprobs` adds each token's log-probability under the model, before any penalty, temperature or cut.
    With a `cache`, the prompt goes on from the text in it, and it ends up holding all but the last new token.
    """
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    call = Call(
        palm, sampling, seq_len, prompt, max_new_tokens, mask, eos_token, stop,
        generator, num_samples, finetune_scope, disable_lora, cache, chunk,
    )  # fmt: skip
    logprobs: list[Tensor] | None = [] if return_logprobs else None
    with evaluating(palm):
        tokens = torch.cat(list(call.pieces(logprobs)), dim=1)
    real = tokens != ENDED
    results: list[Any] = [tokens.where(real, pad_value)]
    if logprobs is not None:
        results.append(torch.cat(logprobs, dim=1)[:, : tokens.shape[1]].where(real, 0))
    if call.is_text:
        lengths = real.sum(dim=1).tolist()
        results = [[row[:n] for row, n in zip(result.tolist(), lengths)] for result in results]
        results[0] = [completion(call.tokenizer, *row, call.stop) for row in zip(call.prompts(), results[0])]
    results = [result[0] if call.is_flat else result for result in results]
    return tuple(results) if return_logprobs else results[0]


@torch.no_grad()
def stream(
    palm: "PaLM", seq_len: int | str | None = None, prompt: Tensor | str | None = None, *,
    max_new_tokens: int | Sequence[int] | None = None, mask: Tensor | None = None,
    temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None,
    repetition_penalty: float = 1.0, eos_token: int | Sequence[int] | None = None, stop: Texts | None = None,
    pad_value: int = 0, generator: torch.Generator | None = None, num_samples: int = 1,
    finetune_scope: str | None = None, disable_lora: bool = False, cache: KVCache | None = None, chunk: int = 1,
) -> Generator[Any, None, None]:  # fmt: skip
    """What `generate` returns, as it comes: `chunk` columns of tokens at a time, or for a string pieces of text."""
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    call = Call(
        palm, sampling, seq_len, prompt, max_new_tokens, mask, eos_token, stop,
        generator, num_samples, finetune_scope, disable_lora, cache, chunk,
    )  # fmt: skip
    if call.is_text and not call.is_flat:
        raise ValueError("text streams one sample of one string; for several, use generate or give token ids")
    with closing(_in_eval_mode(palm, call.pieces())) as pieces:
        if call.is_text:
            tokens = (token for piece in pieces for token in piece[0].tolist())
            yield from stream_text(call.tokenizer, call.prompts()[0], tokens, call.stop)
        else:
            for piece in pieces:
                yield piece[0] if call.is_flat else piece.where(piece != ENDED, pad_value)


def _in_eval_mode(model: nn.Module, pieces: Chunks) -> Chunks:
    with closing(pieces):
        while True:
            with evaluating(model):  # between two pieces, the model is the caller's
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece
