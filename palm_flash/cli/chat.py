"""The chat command."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from palm_flash.cli.flags import parse
from palm_flash.cli.model_flags import SamplingFlags
from palm_flash.data.terminal import printable
from palm_flash.generation.conversation import Conversation
from palm_flash.layers.config import MAX_SIZE, check_range


@dataclass(frozen=True, kw_only=True)
class Chat(SamplingFlags):
    """Talk to a tuned model. Each line of standard input is a turn, and the replies stream to standard output."""

    system: str | None = None
    """A system message. It is kept when old turns are dropped to fit --seq-len."""
    max_new_tokens: int | None = None
    """The maximum number of tokens in a reply. Unset: as many as fit in --seq-len, but at least 256 or half of it."""
    seq_len: int | None = None
    """The maximum number of tokens in history and reply. Unset: the length that the model was trained at, else 1024."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "seq_len", 2, MAX_SIZE, whole=True)


def run_chat(args: list[str]) -> None:
    flags = parse(Chat, args, "chat")
    palm, _, autocast = flags.load()
    talk = Conversation(
        palm, flags.system, seq_len=flags.seq_len, max_new_tokens=flags.max_new_tokens,
        sampling=flags.sampling, stop=flags.stops(), generator=flags.generator(),
    )  # fmt: skip
    with autocast:
        for turn in _turns():
            before = talk.dropped
            for piece in talk.reply(turn):
                print(printable(piece), end="", flush=True)
            print(flush=True)
            if count := talk.dropped - before:
                oldest = "exchange" if count == 1 else f"{count} exchanges"
                print(f"[dropped the oldest {oldest}, to stay within {talk.seq_len} tokens]", file=sys.stderr)
            if not talk.ended:
                print("[the reply was cut off; --max-new-tokens gives it more room]", file=sys.stderr)


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
