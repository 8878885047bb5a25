"""A chat with a model. The history stays in the key/value cache, so a turn reads only what is new."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch

from palm_flash.data import chat
from palm_flash.fast.chooser import sampling_fallback
from palm_flash.generation.call import GPU_CHUNK, CannotCache
from palm_flash.generation.sampling import Sampling
from palm_flash.generation.text import CONTEXT, as_strings, stream_text
from palm_flash.layers.cache import KVCache

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

DEFAULT_LENGTH = 1024  # for a model whose trained length is unknown
REPLY_ROOM = 256  # tokens that a reply may always take, or half the length if that is less


class Conversation:
    """`reply(text)` yields the model's answer in pieces. The oldest exchanges give way to stay within `seq_len`."""

    def __init__(
        self, palm: "PaLM", system: str | None = None, *, seq_len: int | None = None, max_new_tokens: int | None = None,
        sampling: Sampling | None = None, stop: str | Sequence[str] = (), generator: torch.Generator | None = None,
    ) -> None:  # fmt: skip
        if palm.tokenizer is None:
            raise ValueError("a chat needs a tokenizer; set palm.tokenizer")
        self.palm, self.layout, self.max_new_tokens = palm, chat.layout_of(palm.metadata), max_new_tokens
        self.tokenizer = palm.tokenizer
        self.seq_len = seq_len or palm.metadata.get("trained_length") or DEFAULT_LENGTH
        self.options: dict[str, Any] = {
            "generator": generator,
            "chunk": 1 if sampling_fallback(palm) else GPU_CHUNK,  # what runs past a reply's end is cut from the cache
            "eos_token": palm.tokenizer.stop_tokens,
            **vars(sampling or Sampling()),
        }
        # In the first layout only a chat's last reply has an end token. The others end at the user's next turn.
        self.stop = as_strings(stop, "stop") + [chat.HEADS["user"]] * (self.layout == 1)
        self.system = [chat.Message("system", text) for text in as_strings(system or None, "the system text")]
        self.turns: list[chat.Message] = []
        self.dropped = 0  # exchanges, so far
        self.ended = False  # whether the last reply ended before it ran out of room
        self._cache: KVCache | None = None
        self._cached: list[int] | None = []  # the tokens in the cache; None for a model that cannot use one

    def reply(self, text: str) -> Iterator[str]:
        """The reply is written as the result is read."""
        self.turns += chat.Message("user", "".join(as_strings(text, "the message"))), chat.Message("assistant", "")
        return self._pieces(self._prompt(0))

    def _prompt(self, written: int) -> list[int]:
        """The history, less as many old exchanges as must go for a reply of `written` tokens to take one more."""
        while True:
            prompt = chat.prompt_ids(self.system + self.turns[:-1], self.tokenizer, self.layout)
            if len(prompt) + written < self.seq_len or len(self.turns) == 2:
                return prompt
            del self.turns[:2]
            self.dropped += 1

    def _pieces(self, prompt: list[int]) -> Iterator[str]:
        self.ended, text = True, ""
        with closing(self._reply_tokens()) as tokens:
            for piece in stream_text(self.tokenizer, prompt[-CONTEXT:], tokens, self.stop):
                shown = piece if text else piece.removeprefix(" ")  # that space belongs to the layout
                text += piece
                self.turns[-1] = chat.Message("assistant", text.removeprefix(" "))
                yield shown

    def _reply_tokens(self) -> Generator[int, None, None]:
        """A reply that fills `seq_len` pushes out the oldest exchange, and goes on."""
        reply: list[int] = []
        stops = set(self.tokenizer.stop_tokens)
        while stops.isdisjoint(reply[-1:]):
            prompt = self._prompt(len(reply))
            room = self.seq_len - len(prompt)
            if len(self.turns) == 2:  # nothing is left to drop
                limit = self.max_new_tokens or max(room, min(REPLY_ROOM, self.seq_len // 2))
            else:
                limit = min(self.max_new_tokens or room, room)
            if len(reply) < limit:
                with closing(self._tokens(prompt + reply, limit - len(reply))) as tokens:
                    for token in tokens:
                        reply.append(token)
                        yield token
            if len(self.turns) == 2 or len(reply) == self.max_new_tokens:
                break
        self.ended = not stops.isdisjoint(reply[-1:])

    def _tokens(self, prompt: list[int], count: int) -> Generator[int, None, None]:
        kept = self._reuse(prompt, len(prompt) + count)
        try:
            new = torch.tensor(prompt[kept:])
            for piece in self.palm.stream(prompt=new, max_new_tokens=count, cache=self._cache, **self.options):
                tokens = piece.tolist()
                if self._cached is not None:
                    self._cached += tokens
                yield from tokens
        except CannotCache:
            self._cache = self._cached = None
            yield from self._tokens(prompt, count)

    def _reuse(self, prompt: list[int], capacity: int) -> int:
        """Cut the cache back to what it shares with `prompt`, and return how many tokens that is."""
        if self._cached is None:
            return 0
        if self._cache is None or self._cache.capacity < capacity:
            self._cache = self.palm.new_cache(1, max(capacity, self.seq_len + (self.max_new_tokens or 0)))
        same = [a == b for a, b in zip(self._cached[: self._cache.used], prompt[:-1])]
        if self.options["repetition_penalty"] != 1:  # it acts on the prompt that `stream` is given
            same = []
        kept = self._cache.used = [*same, False].index(False)
        self._cache.lengths, self._cached = torch.full_like(self._cache.lengths, kept), list(prompt)
        return kept
