"""What a reward gets to see of a batch of rollouts: their tokens, their text and the records of their prompts."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from palm_flash.data.chat import Message
from palm_flash.data.examples import Row
from palm_flash.data.records import Record
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.distributed import world
from palm_flash.generation.text import completion


@dataclass(frozen=True)
class TrainerState:
    """How far training has come, under the names that TRL's reward functions know."""

    global_step: int = 0  # episodes so far
    max_steps: int = 1
    epoch: float = 0.0  # passes over the prompts
    num_input_tokens_seen: int = 0
    log_history: Sequence[dict[str, float]] = ()  # the figures of each episode since this process began

    @property
    def is_world_process_zero(self) -> bool:
        return world.rank() == 0

    @property
    def is_local_process_zero(self) -> bool:
        return os.environ.get("LOCAL_RANK", "0") == "0"


@dataclass
class Samples:
    rows: list[Row]
    tokenizer: Tokenizer | None
    records: Sequence[Record] = ()  # one for each row, unless the prompts were given as tokens
    state: TrainerState = TrainerState()
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # what the rewards logged
    extras: dict[str, list[Any]] = field(default_factory=dict)  # likewise, with a value for each row
    cut: dict[str, tuple[int, list[bool]]] = field(default_factory=dict)  # a reward's window, and the rows past it

    @cached_property
    def texts(self) -> list[tuple[str, str]]:
        """Each row's prompt and response, as the policy's tokens spell them."""
        assert self.tokenizer is not None
        distinct = list({id(prompt): prompt for prompt, _ in self.rows}.values())  # a group shares its prompt
        decoded = self.tokenizer.decode_batch([*distinct, *(prompt + response for prompt, response in self.rows)])
        prompts = dict(zip(map(id, distinct), decoded))
        rows = zip((prompts[id(prompt)] for prompt, _ in self.rows), decoded[len(distinct) :])
        return [(prompt, whole[len(prompt) :]) for prompt, whole in rows]

    @cached_property
    def answered(self) -> list[Record]:
        """Each row as a record: the whole prompt, even where the policy saw only its end, and the response."""
        if not self.records:
            return [Record("", *text) for text in self.texts]
        return [record.answered(response) for record, (_, response) in zip(self.records, self.texts)]

    def completions(self) -> list[str]:
        """The responses. In a chat, the space after the assistant's head is the layout's, and is left out."""
        opens = [record.is_chat and record.question[-1].role in ("system", "user") for record in self.records]
        return [text.removeprefix(" " * new) for (_, text), new in zip(self.texts, opens or [False] * len(self.rows))]

    def chats(self) -> list[list[dict[str, str]]]:
        """Each row as messages of role and content, with the response last. A plain prompt is the user's."""
        questions = [record.question for record in self.records] or [(Message("text", p),) for p, _ in self.texts]
        return [
            [{"role": "user" if m.role == "text" else m.role, "content": m.content} for m in question]
            + [{"role": "assistant", "content": text}]
            for question, text in zip(questions, self.completions())
        ]

    def noted(self) -> list[dict[str, Any]]:
        """Each row's `extras`."""
        columns = {name: values for name, values in self.extras.items() if len(values) == len(self.rows)}
        return [{name: values[i] for name, values in columns.items()} for i in range(len(self.rows))]


def as_text(row: Row, tokenizer: Tokenizer) -> tuple[str, str]:
    return tokenizer.decode(row[0]), completion(tokenizer, *row)
