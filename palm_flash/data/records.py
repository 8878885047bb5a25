"""Records for tuning and feedback: every accepted shape of row becomes a prompt, a response and a judgement of it.

Dialogues are written as in Bai et al. 2022, "Training a Helpful and Harmless Assistant with RLHF".
"""

import math
import random
import re
import reprlib
import unicodedata
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from palm_flash.data.tables import FIELDS, MAX_CHARACTERS, TOO_LONG, RowError, field_name, read_rows

HUMAN, ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
ROLES = {"user": HUMAN, "human": HUMAN, "assistant": ASSISTANT, "system": "\n\nSystem:"}


@dataclass(frozen=True)
class Record:
    """The model reads `prompt + response`, with nothing put between them."""

    where: str  # "file:line"
    prompt: str = ""
    response: str | None = None  # of a pair, the chosen one
    rejected: str | None = None
    rating: float | None = None


def read_records(path: str | Path) -> list[Record]:
    """Every record of a file, all of one shape. Nothing is dropped: a bad record is an error by file and line."""
    records: list[Record] = []
    try:
        for line, row in read_rows(Path(path).expanduser()):
            try:
                records.append(_record(f"{path}:{line}", _fields(row)))
            except ValueError as error:
                raise RowError(line, str(error)) from None
            _check_same_shape(records[0], records[-1])
    except RowError as error:
        raise ValueError(f"{path}:{error.line}: {error}") from None
    if not records:
        raise ValueError(f"{path} holds no records; give a file with at least one")
    *others, last = records
    total = sum(record.rating or 0 for record in others)
    if last.rating and _topic(last).lower() == "total" and math.isclose(last.rating, total):  # a spreadsheet's footer
        raise ValueError(f"{last.where}: this row is the sum of the ratings above it; remove it")
    return records


def hold_out(records: list[Record], fraction: float, seed: int) -> tuple[list[Record], list[Record]]:
    """(train, valid), with about `fraction` of the records in valid and no prompt on both sides."""
    if not 0 < fraction < 1:
        raise ValueError(f"the fraction to hold out is {fraction}; give one between 0 and 1")
    topics = [_topic(record) for record in records]
    sizes = Counter(topics)
    if len(sizes) < 2:
        raise ValueError(
            f"holding out needs 2 different prompts and the data has {len(sizes)}; add more or use --valid"
        )
    order = sorted(sizes)
    random.Random(seed).shuffle(order)
    held: set[str] = set()
    wanted = fraction * len(records)
    for topic in order:
        if sizes[topic] < 2 * wanted and len(held) < len(sizes) - 1:  # taking it comes closer to the fraction
            held.add(topic)
            wanted -= sizes[topic]
    held = held or {min(order, key=sizes.__getitem__)}
    train = [record for record, topic in zip(records, topics) if topic not in held]
    return train, [record for record, topic in zip(records, topics) if topic in held]


def _topic(record: Record) -> str:
    text = record.prompt or record.response or ""
    if HUMAN in text:
        text = text.partition(HUMAN)[2].partition(ASSISTANT)[0]
    return text.strip()


def _check_same_shape(first: Record, last: Record) -> None:
    for name in ("response", "rejected", "rating"):
        if (getattr(first, name) is None) != (getattr(last, name) is None):
            lacks, has = (first, last) if getattr(first, name) is None else (last, first)
            raise ValueError(f"{lacks.where}: there is no '{name}', though {has.where} has one; give all one shape")


def _fields(row: Any) -> dict[str, Any]:
    """The known fields of a row that have a value."""
    if not isinstance(row, dict):
        return {"messages" if isinstance(row, list) else "prompt": row}
    known = {field_name(key): value for key, value in row.items() if field_name(key) in FIELDS}
    if len(known) < sum(field_name(key) in FIELDS for key in row):
        raise ValueError("two fields differ only in case or spaces; rename one")
    if not known:
        raise ValueError(f"none of {reprlib.repr(list(row))} is a known field; rename to {', '.join(FIELDS)}")
    return {name: value for name, value in known.items() if value is not None}


def _record(where: str, fields: dict[str, Any]) -> Record:
    def need(*names: str) -> list[Any]:
        if missing := [name for name in names if name not in fields]:
            raise ValueError(f"there is no '{missing[0]}'; add it or remove the record")
        return [fields[name] for name in names]

    response = rejected = rating = None
    if "chosen" in fields or "rejected" in fields:
        sides = [_exchange(fields.get("prompt", ""), reply) for reply in need("chosen", "rejected")]
        (prompt, response), (other_prompt, rejected) = sides
        if prompt != other_prompt or not (prompt or "prompt" in fields):
            prompt, response, rejected = _split_shared(prompt + response, other_prompt + rejected)
    else:
        rating = _rating(fields.get("rating", ""))
        if "response" in fields:
            prompt, response = _exchange(*need("prompt", "response"))
        elif "messages" in fields:
            prompt, response = _last_reply(_turns(fields["messages"]))
        elif "text" in fields and "prompt" in fields:
            raise ValueError("'text' beside 'prompt' is ambiguous; rename it to 'response', or remove one")
        elif "prompt" in fields:
            prompt = fields["prompt"]
            prompt = "".join(_turns(prompt)) + ASSISTANT if isinstance(prompt, list) else _text(prompt)
        else:
            prompt, response = "", _text(*need("text"))
        if rating is not None and response is None:
            raise ValueError("there is a 'rating' but no 'response' to rate; add it or remove the rating")
    if len(prompt) + len(response or "") + len(rejected or "") > MAX_CHARACTERS:
        raise ValueError(TOO_LONG)
    return Record(where, prompt, response, rejected, rating)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"found {reprlib.repr(value)} where text belongs; give a string in quotes")
    if half := re.search("[\ud800-\udfff]", value):
        raise ValueError(f"the text holds {half[0]!r}, half of a surrogate pair; complete or remove it")
    return value


def _rating(value: Any) -> float | None:
    if isinstance(value, str):
        if not (value := value.strip()):
            return None
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", value):
            raise ValueError(f"the comma in the rating {value} may mark decimals or thousands; use a point or nothing")
        spelled = value.replace(",", ".").replace("\N{MINUS SIGN}", "-")
        if re.fullmatch(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", spelled):
            value = float(spelled)
    if not isinstance(value, int | float | Decimal) or not math.isfinite(value):
        raise ValueError(f"the rating {reprlib.repr(value)} is not a finite number; write one such as 4 or 4.5")
    return float(value)


def _turns(messages: Any) -> list[str]:
    """Each chat message as text, such as "\\n\\nHuman: Hello"."""
    if not isinstance(messages, list) or not messages or not all(isinstance(item, dict) for item in messages):
        raise ValueError(f"found {reprlib.repr(messages)} where messages belong; give a list of role and content")
    turns = []
    for item in messages:
        message = {field_name(key): value for key, value in item.items()}
        role = field_name(str(message.get("role")))
        if role not in ROLES or "content" not in message:
            raise ValueError(f"the message {reprlib.repr(item)} needs 'content' and a 'role' from {', '.join(ROLES)}")
        turns.append(f"{ROLES[role]} {_text(message['content'])}")
    return turns


def _last_reply(turns: list[str]) -> tuple[str, str | None]:
    for index in reversed(range(len(turns))):
        if turns[index].startswith(ASSISTANT):
            return "".join(turns[:index]) + ASSISTANT, turns[index].removeprefix(ASSISTANT)
    return "".join(turns) + ASSISTANT, None


def _exchange(prompt: Any, reply: Any) -> tuple[str, str]:
    """A prompt and its reply, either of which may be text or chat messages."""
    if not isinstance(prompt, list) and not isinstance(reply, list):
        return _text(prompt), _text(reply)
    before = _turns(prompt) if isinstance(prompt, list) else [f"{HUMAN} {prompt}"] if _text(prompt) else []
    turns = _turns(reply) if isinstance(reply, list) else [f"{ASSISTANT} {_text(reply)}"]
    # Many data sets give the whole dialogue as the reply, and repeat its question as the prompt.
    prompt, response = _last_reply(turns if set(before) <= set(turns) else before + turns)
    if response is None or not any(turn.startswith(ASSISTANT) for turn in turns):
        raise ValueError("a reply has no assistant message; add it or remove the record")
    return prompt, response


def _split_shared(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The start that both sides share, as the prompt, and the rest of each."""
    cut = next((i for i, (a, b) in enumerate(zip(chosen, rejected)) if a != b), min(len(chosen), len(rejected)))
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
