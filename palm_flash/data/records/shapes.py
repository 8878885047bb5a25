"""A record, and how each shape of row becomes one: a conversation, its reply or pair of replies, and a judgement."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from palm_flash.data import chat
from palm_flash.data.chat import Message
from palm_flash.data.records import cells

Turns = tuple[Message, ...]
ASSISTANT = chat.HEADS["assistant"]


@dataclass(frozen=True)
class Record:
    """As text, the model reads `prompt + response`, with nothing put between them. A chat also keeps its messages."""

    where: str  # "file:line"
    prompt: str = ""
    response: str | None = None  # of a pair, the chosen one
    rejected: str | None = None
    rating: float | None = None

    context: Turns = field(default=(), compare=False)  # a chat's messages before the response
    replies: tuple[Turns, ...] = field(default=(), compare=False)  # its response, and the rejected one
    follow_up: Turns = field(default=(), compare=False)  # what the user says after the last response
    undesirable: bool = field(default=False, compare=False)  # an example of what not to write, as in KTO
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # every column, as the file has it
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # those that are no part of the above

    @property
    def is_chat(self) -> bool:
        return bool(self.context or self.replies)

    @property
    def conversation(self) -> tuple[Turns, list[Turns]]:
        """The messages before the response, and those of each side. Plain text is a message too."""
        sides = [text for text in (self.response, self.rejected) if text is not None]
        if self.is_chat:
            return self.context, list(self.replies[: len(sides)])
        return (Message("text", self.prompt),), [(Message("text", text, True),) for text in sides]

    @property
    def question(self) -> Turns:
        """What a rollout is given: the prompt, a whole chat that ends with the user, or else the text."""
        if self.is_chat:
            return self.context + (self.replies[0] + self.follow_up if self.follow_up else ())
        return (Message("text", self.prompt or (self.response or "" if self.rejected is None else "")),)

    def answered(self, text: str) -> "Record":
        """`question` with `text` as its response, for a reward model to score."""
        question = self.question
        if not self.is_chat or not question:
            return Record(self.where, chat.as_text(question), text)
        opens = question[-1].role in ("system", "user")
        reply = Message("assistant", text.removeprefix(" "), True) if opens else Message("text", text, True)
        return _from_chat(self.where, [*question], [[reply]])


def build(where: str, fields: dict[str, Any], others: cells.Others, as_chat: bool) -> Record:
    """The record of a row's fields. `as_chat` makes a plain prompt the user's turn."""
    paired = "chosen" in fields or "rejected" in fields
    names = ("chosen", "rejected") if paired else ("response",) * ("response" in fields)
    if missing := [name for name in names if name not in fields]:
        raise ValueError(f"there is no '{missing[0]}'; add it, or say what the columns hold with --columns")
    if "text" in fields:
        return Record(where, "", cells.text(fields["text"]))
    sides = [fields[name] for name in names]
    if any(map(cells.is_texts, sides)):
        raise ValueError("a reply is a list of texts; join its steps into one, or give two as 'chosen' and 'rejected'")
    prompt = _prompt(fields, others)
    if isinstance(prompt, str):
        asked = [Message("user", prompt)] if prompt else []
        texts = [cells.text(side) for side in sides if not isinstance(side, list | dict)]
        if len(texts) == len(sides) and not as_chat:
            splits = paired and "prompt" not in fields
            return _with_transcript(_from_text(where, *(split_shared(*texts) if splits else (prompt, *texts))))
        if paired and len(texts) == 1 and not prompt:  # one whole text, and one list of messages
            texts = [prompt + s if s in texts else chat.as_text(_dialogue(asked, s, others)) for s in sides]
            return _with_transcript(Record(where, *split_shared(*texts)))
        prompt = asked

    opening = cells.history(fields.get("history"), others)
    if "messages" in fields and names == ("response",) and prompt[-1].role == "assistant":  # only a prompt is continued
        if isinstance(sides[0], str) and sides[0].strip() != prompt[-1].content.strip():
            raise ValueError("the messages end with a reply, and the response is another; keep one of the two")
        sides = [] if isinstance(sides[0], str) else sides
    if not sides:
        last = max((i for i, m in enumerate(prompt) if m.role == "assistant" and "messages" in fields), default=-1)
        if last < 0:
            return _from_chat(where, _with_system(opening + prompt, fields), [])
        record = _from_chat(where, _with_system(opening + prompt[:last], fields), [prompt[last : last + 1]])
        asks = any(message.role == "user" for message in prompt[last:])
        return replace(record, follow_up=tuple(prompt[last + 1 :]) if asks else ())

    dialogues = [_dialogue(prompt, side, others) for side in sides]
    dialogues = [_with_system(opening + dialogue, fields) for dialogue in dialogues]
    # The responses begin at the last one that both sides reach by the same way.
    shared = shared_length(_spelled(dialogues[0][:-1]), _spelled(dialogues[-1][:-1]))
    starts = [i for i in range(shared + 1) if all(d[i].role in ("assistant", "text") for d in dialogues)]
    cut = starts[-1] if starts else shared
    if starts:
        return _from_chat(where, dialogues[0][:cut], [dialogue[cut:] for dialogue in dialogues])
    record = Record(where, *split_shared(*map(chat.as_text, dialogues)))
    return replace(record, context=tuple(dialogues[0][:cut]), replies=tuple(tuple(d[cut:]) for d in dialogues))


def _prompt(fields: dict[str, Any], others: cells.Others) -> str | list[Message]:
    if "messages" in fields:
        return cells.messages(fields["messages"], others)
    parts = [fields[name] for name in ("prompt", "instruction", "input") if name in fields]
    if len(parts) == 1 and isinstance(parts[0], list | dict):
        return [replace(message, learned=False) for message in cells.messages(parts[0], others)]
    text = "\n\n".join(part for part in map(cells.text, parts) if part.strip() or len(parts) == 1)
    if not fields.keys() & {"instruction", "input"}:
        return text
    if not text.strip():
        raise ValueError("the question is empty; add it or remove the record")
    return [Message("user", text)]


def _dialogue(prompt: list[Message], side: Any, others: cells.Others) -> list[Message]:
    """A prompt with one of its replies, up to the last assistant message."""
    if isinstance(side, list | dict):
        turns = cells.messages(side, others)
    else:
        turns = chat.parse(cells.text(side)) or []
        if not (any(message.role == "assistant" for message in turns) and _repeats(prompt, turns)):
            turns = [Message("assistant", cells.text(side), True)]  # so a role's name in a reply stays text
    repeats = _repeats(prompt, turns)
    while turns and turns[-1].role != "assistant":
        turns.pop()
    if not turns:
        raise ValueError("a reply has no assistant message; add it or remove the record")
    if repeats:
        return turns
    if prompt[-1].role == turns[0].role == "assistant":
        turns[0] = replace(turns[0], role="text")  # the prompt began this message
    return prompt + turns


def _repeats(prompt: list[Message], turns: list[Message]) -> bool:
    """Many sets give the whole dialogue beside its question."""
    if set(_spelled(prompt)) <= set(_spelled(turns)):
        return True
    asked = "" if len(prompt) != 1 else "".join(m.content for m in turns if m.role != "assistant")
    return bool(asked) and all(part.strip() in asked for part in prompt[0].content.split("\n\n"))


def _spelled(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message.role, message.content) for message in messages]


def _with_system(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    system = Message("system", cells.text(fields.get("system", "")))
    return [system, *messages] if system.content.strip() and system not in messages else messages


def _from_chat(where: str, context: list[Message], replies: list[list[Message]]) -> Record:
    if replies:
        head = ASSISTANT * (replies[0][0].role == "assistant")
        texts = [chat.as_text(context) + head, *(chat.as_text(reply).removeprefix(head) for reply in replies)]
    else:
        texts = [chat.as_text(context, as_prompt=True)]
    return replace(_from_text(where, *texts), context=tuple(context), replies=tuple(map(tuple, replies)))


def _from_text(where: str, prompt: str, response: str | None = None, rejected: str | None = None) -> Record:
    return Record(where, prompt, response, rejected)


def _with_transcript(record: Record) -> Record:
    """Text in the form of hh-rlhf is a chat."""
    context = chat.parse(record.prompt, as_prompt=True)
    if context is None:
        return record
    texts = [text for text in (record.response, record.rejected) if text is not None]
    if not record.prompt.endswith(ASSISTANT):  # the assistant's last message goes on
        return replace(record, context=tuple(context), replies=tuple((Message("text", t, True),) for t in texts))
    replies = [chat.parse(ASSISTANT + (text if text.startswith(" ") else f" {text}")) or [] for text in texts]
    return replace(record, context=tuple(context), replies=tuple(map(tuple, replies)))


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def split_shared(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The start that both sides share, as the prompt, and the rest of each."""
    cut = shared_length(chosen, rejected)
    shared = chosen[:cut]
    if ASSISTANT in shared:
        cut = shared.rindex(ASSISTANT) + len(ASSISTANT)
    else:
        if any(map(_in_word, chosen[cut : cut + 1] + rejected[cut : cut + 1])):
            while cut and _in_word(shared[cut - 1]):
                cut -= 1
        cut = len(shared[:cut].rstrip(" "))  # a subword token holds the space before its word
    return shared[:cut], chosen[cut:], rejected[cut:]


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" or character in "'’"
