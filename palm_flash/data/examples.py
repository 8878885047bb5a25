"""Records as token ids: a prompt and its responses, cut to a length, with the tokens that are learned marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from palm_flash.data import chat, v1
from palm_flash.data.records.shapes import Record, shared_length
from palm_flash.data.tokenizer import Tokenizer

Row = tuple[list[int], list[int]]  # a prompt and a response


@dataclass(frozen=True)
class Example:
    record: Record
    prompt: list[int]
    responses: list[list[int]]  # none, one, or the chosen and the rejected
    truncated: bool
    learned: list[list[bool]] | None = None  # for each token of each response; None if all are

    @property
    def rows(self) -> list[Row]:
        return [(self.prompt, response) for response in self.responses]

    @property
    def marks(self) -> list[list[bool]]:
        return self.learned or [[True] * len(response) for response in self.responses]

    @property
    def length(self) -> int:
        return len(self.prompt) + max(map(len, self.responses), default=0)


def encode(record: Record, tokenizer: Tokenizer, seq_len: int, predicted: bool, layout: int = 1) -> Example:
    """The prompt and each response, with its end token, in at most `seq_len` tokens a row.

    A response that is to be `predicted` needs a token before it, so the end token stands in for an empty prompt.
    """
    return encode_batch([record], tokenizer, seq_len, predicted, layout)[0]


def encode_batch(
    records: Sequence[Record], tokenizer: Tokenizer, seq_len: int, predicted: bool, layout: int = 1
) -> list[Example]:
    """`encode` for each record, on all cores."""
    if layout == v1.LAYOUT:
        return [Example(record, *v1.encode(record, tokenizer, seq_len, predicted)) for record in records]
    start, examples = [tokenizer.eos_token] * predicted, []
    for record, sides in zip(records, _encode_groups(list(map(_sides, records)), tokenizer, layout)):
        if sides:
            examples.append(_example(record, sides, start))
        else:
            prompt = chat.prompt_ids(record.conversation[0], tokenizer, layout)
            examples.append(Example(record, prompt or start, [], False))
    return [_cut(example, seq_len, tokenizer) for example in examples]


def encode_prompt(record: Record, tokenizer: Tokenizer, seq_len: int, layout: int = 1) -> Example:
    """What a rollout is given."""
    if layout == v1.LAYOUT:
        prompt = tokenizer.encode(chat.as_text(record.question, as_prompt=True))
    else:
        prompt = chat.prompt_ids(record.question, tokenizer, layout)
    return _cut(Example(record, prompt or [tokenizer.eos_token], [], False), seq_len, tokenizer)


def demonstrations(record: Record, tokenizer: Tokenizer, seq_len: int, layout: int = 1) -> list[Example]:
    """Examples in which every learned turn of a record is learned once, with its end token.

    The turns that fit in `seq_len` share one example. Each later turn gets its own, after as much of the chat as fits.
    So does every turn in layout 1, where only the last has an end token.
    """
    return demonstrations_batch([record], tokenizer, seq_len, layout)[0]


def demonstrations_batch(
    records: Sequence[Record], tokenizer: Tokenizer, seq_len: int, layout: int = 1
) -> list[list[Example]]:
    """`demonstrations` for each record, on all cores."""
    if layout == v1.LAYOUT:
        examples = encode_batch(
            [replace(record, rejected=None) for record in records], tokenizer, seq_len, True, layout
        )
        return [[example] if example.responses else [] for example in examples]
    start = [tokenizer.eos_token]
    groups = zip(records, _encode_groups([_learned_chats(r, seq_len, layout) for r in records], tokenizer, layout))
    if layout == 1:
        return [[_cut(_example(r, [side], start), seq_len, tokenizer) for side in sides] for r, sides in groups]
    return [_turns(record, *sides[0], tokenizer, seq_len) if sides else [] for record, sides in groups]


def shown(record: Record) -> list[chat.Message]:
    """A record's messages as supervised tuning takes them: of a pair, the chosen side."""
    context, replies = record.conversation
    messages = [*context, *(replies[0] if replies else ()), *record.follow_up]
    return _as_context(messages) if record.undesirable else messages


def stretches(marks: Sequence[bool]) -> list[tuple[int, int]]:
    """Where each run of learned tokens begins and ends."""
    edges = np.flatnonzero(np.diff(np.array([False, *marks, False]))).tolist()
    return list(zip(edges[::2], edges[1::2]))


def reward_layout(metadata: Mapping[str, Any]) -> int:
    """How a reward model met its records, and so how it is to meet new ones."""
    return chat.layout_of(metadata) if "chat" in metadata else v1.LAYOUT


def _encode_groups(groups: list[list[chat.Messages]], tokenizer: Tokenizer, layout: int) -> list[list[chat.Encoded]]:
    encoded = chat.encode_batch([messages for group in groups for messages in group], tokenizer, layout)
    return [[next(encoded) for _ in group] for group in groups]


def _sides(record: Record) -> list[chat.Messages]:
    """A whole chat for each response, in which only that is learned."""
    context, replies = record.conversation
    judged = ([replace(m, learned=m.role in ("assistant", "text")) for m in reply] for reply in replies)
    return [[*_as_context(context), *reply] for reply in judged]


def _learned_chats(record: Record, seq_len: int, layout: int) -> list[chat.Messages]:
    """The chat up to its last learned turn, or in layout 1 up to each, with no more messages than could fit."""
    messages = shown(record) if record.response is not None else []
    turns = [index for index, message in enumerate(messages) if message.learned]
    if layout == 1:
        return [[*_as_context(messages[max(turn - seq_len, 0) : turn]), messages[turn]] for turn in turns]
    return [messages[: turn + 1] for turn in turns[-1:]]


def _turns(record: Record, ids: list[int], marks: list[bool], tokenizer: Tokenizer, seq_len: int) -> list[Example]:
    examples: list[Example] = []
    start, bos = [tokenizer.eos_token], len(tokenizer.start)
    if marks[0]:
        ids, marks = start + ids, [False, *marks]
    for begin, end in stretches(marks):
        if end <= seq_len:
            examples = [_example(record, [(ids[:end], marks[:end])], start)]
        else:
            prompt = ids[:bos] + ids[max(begin - seq_len, bos) : begin]
            examples.append(_cut(Example(record, prompt, [ids[begin:end]], True), seq_len, tokenizer))
    return examples


def _as_context(messages: chat.Messages) -> list[chat.Message]:
    return [replace(message, learned=False) if message.learned else message for message in messages]


def _example(record: Record, sides: list[chat.Encoded], start: list[int]) -> Example:
    """The prompt is what the sides share before anything is learned."""
    ends = [len(marks) - marks[::-1].index(True) for _, marks in sides]  # a chat template may end on a newline
    sides = [(ids[:end], marks[:end]) for (ids, marks), end in zip(sides, ends)]
    cut = min(marks.index(True) for _, marks in sides)
    if len(sides) > 1 and sides[0][0][:cut] != sides[1][0][:cut]:
        cut = shared_length(sides[0][0], sides[1][0])
    learned = [marks[cut:] for _, marks in sides]
    prompt, responses = sides[0][0][:cut] or start, [ids[cut:] for ids, _ in sides]
    return Example(record, prompt, responses, False, None if all(map(all, learned)) else learned)


def _cut(example: Example, seq_len: int, tokenizer: Tokenizer) -> Example:
    """The prompt gives way from the left, down to half of `seq_len`. Then the responses do, from the right.

    A model that expects a BOS token keeps it, since such a model's attention relies on finding it first.
    """
    if example.length <= seq_len:
        return example
    room = max(seq_len - max(map(len, example.responses), default=0), seq_len // 2)
    prompt = example.prompt[max(len(example.prompt) - room, 0) :]
    if (bos := list(tokenizer.start)) == example.prompt[: len(bos)]:
        prompt[: len(bos)] = bos
    learned = example.learned and [marks[: seq_len - len(prompt)] for marks in example.learned]
    return Example(example.record, prompt, [r[: seq_len - len(prompt)] for r in example.responses], True, learned)
