"""The values in a row, checked: text, ratings, and chat messages as OpenAI, ShareGPT and Axolotl spell them."""

import json
import math
import re
import reprlib
import string
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from numbers import Real
from typing import Any

from palm_flash.data import chat
from palm_flash.data.chat import CONTENT_KEYS, ROLE_KEYS, ROLES, WEIGHT_KEYS, Message
from palm_flash.data.records.columns import flag
from palm_flash.data.tables import field_name

Others = list[tuple[str, Any]]  # the keys of messages that were not read, with their values
TOOL_WORDS = ("tool_calls", "function_call", "tool", "function", "observation", "ipython")


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"found {reprlib.repr(value)} where text belongs; give a string in quotes")
    if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
        raise ValueError(f"the text holds {half[0]!r}, half of a surrogate pair; complete or remove it")
    return value


def rating(value: Any, decimal_comma: bool = False) -> float | None:
    """A number, or None for an empty cell. True and false are 1 and 0."""
    if isinstance(value, str):
        if not (value := value.strip()):
            return None
        if decimal_comma and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", value):
            raise ValueError(f"the point in the rating {value} is ambiguous beside semicolons; use a comma or nothing")
        if not decimal_comma and re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", value):
            raise ValueError(f"the comma in the rating {value} may mark decimals or thousands; use a point or nothing")
        spelled = {"true": "1", "false": "0"}.get(value.lower(), value).replace(",", ".").replace("\N{MINUS SIGN}", "-")
        if re.fullmatch(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", spelled):
            value = float(spelled)
    with suppress(OverflowError):
        if isinstance(value, Real | Decimal) and math.isfinite(value):
            return float(value)
    raise ValueError(f"the rating {reprlib.repr(value)} is not a finite number; write one such as 4 or 4.5")


def messages(value: Any, others: Others) -> list[Message]:
    """A list of messages, one alone, or a transcript. The keys that were not read are added to `others`."""
    if isinstance(value, str) and (transcript := chat.parse(text(value))):
        return transcript
    value = unpacked(value)
    if isinstance(value, dict):
        others += _filled({key: value[key] for key in value if "messages" in value and key != "messages"})
        value = value.get("messages", [value])
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        raise ValueError(f"found {reprlib.repr(value)} where messages belong; give a list of role and content")
    return [_message(item, others) for item in value]


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def passage(name: str, value: Any) -> str:
    """The text in a column beside a question. Of a list, each text takes a line."""
    if not (isinstance(value, str) or is_texts(value)):
        advice = f"write it as one, or leave it out with --columns {flag('unused', name)}"
        raise ValueError(f"{name!r} is not a text or a list of texts; {advice}")
    return text("\n".join(texts(value)))


def texts(value: Any) -> Iterator[str]:
    """Every text in a value, however deep. Of a message, only the content."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        is_message = not value.keys().isdisjoint(ROLE_KEYS)
        yield from texts([item for key, item in value.items() if key in CONTENT_KEYS or not is_message])
    elif isinstance(value, list):
        for item in value:
            yield from texts(item)


def holds_messages(value: Any) -> bool:
    if isinstance(value, dict):
        return any(isinstance(value.get(key), str) for key in CONTENT_KEYS) or holds_messages(list(value.values()))
    return isinstance(value, list) and any(map(holds_messages, value))


def is_chat(value: Any) -> bool:
    with suppress(ValueError):
        return not isinstance(value, str) and bool(messages(value, []))
    return False


def ranked(row: Mapping[str, Any], found: Mapping[str, str]) -> list[str]:
    """The columns of two numbered replies, the better first. The verdict gives its number, as 2 does for output_2."""
    names, verdict = [found["chosen"], found["rejected"]], row[found["winner"]]
    said = re.fullmatch(r"(?:[a-z]+[ _-]?)??([012ab])(?:\.0)?", field_name(str(verdict)))
    numbers = [field_name(name)[-1] for name in names]
    if not said or said[1] not in numbers:
        raise ValueError(
            f"{found['winner']!r} is {reprlib.repr(verdict)}, which names neither {names[0]!r} nor {names[1]!r}; "
            f"give {numbers[0]} or {numbers[1]} for the better one, and remove ties"
        )
    return names if said[1] == numbers[0] else names[::-1]


def answer_index(answer: Any, choices: list[str], labels: Any = None) -> int:
    """The right choice may be given by its index from 0, its label or letter, or its text."""
    if isinstance(labels, list) and answer in labels[: len(choices)]:
        return labels.index(answer)
    spellings = (choices, list(map(str, range(len(choices)))), list(string.ascii_uppercase[: len(choices)]))
    if isinstance(answer, str):
        found = {names.index(answer) for names in spellings if answer in names}
    else:
        found = {index for index in range(len(choices)) if index == answer and not isinstance(answer, bool)}
    if len(found) != 1:
        cause = "is ambiguous" if found else "is none of the choices"
        advice = f"give its letter, or in JSON a number from 0 to {len(choices) - 1} without quotes"
        raise ValueError(f"the answer {reprlib.repr(answer)} {cause}; {advice}")
    return found.pop()


def choice(answer: Any, choices: list[str]) -> Any:
    """The text of the choice that an index or a letter stands for. Any other answer is a reply as it is."""
    is_index = type(answer) in (int, float) or (isinstance(answer, str) and re.fullmatch(r"[0-9A-Z]", answer))
    return choices[answer_index(answer, choices)] if is_index else answer


def choice_list(value: Any) -> Any:
    """A cell of choices as a list, in which numbers are texts. Anything else stays as it is."""
    if isinstance(value := unpacked(value), str) and value.startswith(("['", '["')):
        raise ValueError("the choices are a list as Python prints it; write it as JSON, or save the rows as JSON lines")
    return [str(item) if type(item) in (int, float) else item for item in value] if isinstance(value, list) else value


def lettered(row: Mapping[str, Any]) -> list[str]:
    """The columns A, B, ... that hold the choices, as in MMLU. They count only if the answer names one of them."""
    names = {field_name(name): name for name, value in row.items() if value not in (None, "")}
    letters = "".join(takewhile(names.__contains__, string.ascii_lowercase))
    is_named = len(letters) > 1 and row.get(names.get("answer", "")) in tuple(letters.upper())
    return [names[letter] for letter in letters] if is_named else []


def history(value: Any, others: Others) -> list[Message]:
    """Earlier turns: messages, or Alpaca's list of [question, answer]."""
    if not (value := unpacked(value)):
        return []
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        return [m for q, a in value for m in (Message("user", text(q)), Message("assistant", text(a), True))]
    try:
        return messages(value, others)
    except ValueError as error:
        raise ValueError(f"in the history, {error}, or leave it out with --columns unused=history") from None


def unpacked(value: Any) -> Any:
    """A table holds a list as JSON in a cell."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.startswith("[") else value
    return value


def without(value: Any, keys: Collection[str]) -> Any:
    """A message or a list of them, without some of their keys."""
    if isinstance(value, dict):
        return {key: without(item, keys) for key, item in value.items() if field_name(key) not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list) else value


def _message(item: dict[str, Any], others: Others) -> Message:
    keys = {field_name(key): value for key, value in item.items() if value is not None}
    role, content = (next((keys.pop(n) for n in names if n in keys), None) for names in (ROLE_KEYS, CONTENT_KEYS))
    weights = [keys.pop(name) for name in WEIGHT_KEYS if name in keys]
    role = field_name(str(role))
    if role in TOOL_WORDS or any(keys.get(name) for name in TOOL_WORDS):
        raise ValueError(
            f"the message {reprlib.repr(item)} is a tool call or its result, which the chat layout has no form for; "
            "write it as the text of an assistant or user message, or remove the record"
        )
    if role not in ROLES or content is None:
        raise ValueError(f"the message {reprlib.repr(item)} needs 'content' and a 'role' from {', '.join(chat.HEADS)}")
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise ValueError(f"a message has the weight {reprlib.repr(odd[0])}; use 1 to learn it, or 0 to skip it")
    others += _filled(keys)
    if isinstance(content, list):
        content = "".join(_part(part, others) for part in content)
    return Message(ROLES[role], text(content), ROLES[role] == "assistant" and all(weights))


def _filled(keys: dict[str, Any]) -> Others:
    return [(key, value) for key, value in keys.items() if value not in (None, "", [], {})]


def _part(part: Any, others: Others) -> str:
    if not isinstance(part, dict):
        return text(part)
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise ValueError(f"a message has a part of type {reprlib.repr(part['type'])}; only text is read, so remove it")
    name = next((key for key in reversed(CONTENT_KEYS) if part.get(key) is not None), "text")
    others += _filled({key: value for key, value in part.items() if key not in ("type", name)})
    return text(part.get(name))
