"""A chat with a model. The history stays in the key/value cache, so a turn reads only what is new."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch

from palm_flash.data import chat
from palm_flash.generation.call import CannotCache
from palm_flash.generation.sampling import Sampling
from palm_flash.generation.text import as_strings, stream_text
from palm_flash.layers.cache import KVCache

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

DEFAULT_LENGTH = 1024  # for a model whose trained length is unknown
REPLY_ROOM = 256  # tokens that are kept free for a reply, or half the length if that is less


class Conversation:
    """`reply(text)` yields the model's answer in pieces. The oldest exchanges give way to stay within `seq_len`."""

    def __init__(
        self, palm: "PaLM", system: str | None = None, *, seq_len: int | None = None, max_new_tokens: int | None = None,
        sampling: Sampling | None = None, stop: str | Sequence[str] = (), generator: torch.Generator | None = None,
    ) -> None:  # fmt: skip
        if palm.tokenizer is None:
            raise ValueError("a chat needs a tokenizer; set palm.tokenizer")
        self.palm, self.layout, self.max_new_tokens = palm, chat.layout_of(palm.metadata), max_new_tokens
        self.seq_len = seq_len or palm.metadata.get("trained_length") or DEFAULT_LENGTH
        self.options = {"generator": generator, "eos_token": palm.tokenizer.eos_token, **vars(sampling or Sampling())}
        # In the first layout only a chat's last reply has an end token. The others end at the user's next turn.
        self.stop = as_strings(stop, "stop") + [chat.HEADS["user"]] * (self.layout == 1)
        self.system = [chat.Message("system", text) for text in as_strings(system or None, "the system text")]
        self.turns: list[chat.Message] = []
        self.dropped = 0  # exchanges, so far
        self.ended = False  # whether the last reply ended before it ran out of room
        self._cache: KVCache | None = None
        self._cached: list[int] | None = []  # the tokens in the cache; None for a model that cannot use one

    def reply(self, text: str) -> Iterator[str]:
        """Old exchanges are dropped at once, and the reply is written as the result is read."""
        self.turns.append(chat.Message("user", "".join(as_strings(text, "the message"))))
        room = min(self.max_new_tokens or REPLY_ROOM, self.seq_len // 2)
        while True:
            prompt = chat.prompt_ids(self.system + self.turns, self.palm.tokenizer, self.layout)
            if len(prompt) + room <= self.seq_len or len(self.turns) < 3:
                break
            del self.turns[:2]
            self.dropped += 1
        self.turns.append(chat.Message("assistant", ""))
        return self._pieces(prompt, self.max_new_tokens or max(self.seq_len - len(prompt), room))

    def _pieces(self, prompt: list[int], count: int) -> Iterator[str]:
        self.ended, text = True, ""
        with closing(self._tokens(prompt, count)) as tokens:
            for piece in stream_text(self.palm.tokenizer, prompt, tokens, self.stop):
                shown = piece if text else piece.removeprefix(" ")  # that space belongs to the layout
                text += piece
                self.turns[-1] = chat.Message("assistant", text.removeprefix(" "))
                yield shown

    def _tokens(self, prompt: list[int], count: int) -> Any:
        kept, token = self._reuse(prompt, len(prompt) + count), None
        try:
            new = torch.tensor(prompt[kept:])
            for piece in self.palm.stream(prompt=new, max_new_tokens=count, cache=self._cache, **self.options):
                token = int(piece)
                if self._cached is not None:
                    self._cached.append(token)
                yield token
        except CannotCache:
            self._cache = self._cached = None
            yield from self._tokens(prompt, count)
        else:
            self.ended = token == self.palm.tokenizer.eos_token

    def _reuse(self, prompt: list[int], capacity: int) -> int:
        """Cut the cache back to what it shares with `prompt`, and return how many tokens that is."""
        if self._cached is None:
            return 0
        if self._cache is None or self._cache.capacity < capacity:
            self._cache = self.palm.new_cache(1, max(capacity, self.seq_len + (self.max_new_tokens or 0)))
        same = [a == b for a, b in zip(self._cached[: self._cache.used], prompt[:-1])]
        kept = self._cache.used = [*same, False].index(False)
        self._cache.lengths, self._cached = torch.full_like(self._cache.lengths, kept), list(prompt)
        return kept
