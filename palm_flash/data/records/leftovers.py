"""The rule for whatever else a row holds: it is used, or the user is told.

What the record does not use is listed, and long text earns a warning. What would change the record's meaning is
refused, with the flag that leaves it out. A flag that reads it is advised only where it can be read in one way.
"""

import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

from palm_flash.data import chat
from palm_flash.data.records import cells
from palm_flash.data.records.columns import ASKING, BESIDE, NAMES, flag
from palm_flash.data.records.shapes import Record
from palm_flash.data.tables import field_name

LONG_TEXT = 100  # characters
LINKS = {"parent", "parent_id", "parent_message_id", "reply_to", "in_reply_to"}  # columns that point to another row

# Words in a name. They never choose a column, and only show that leaving it out would be a mistake.
MARKS = {
    "weight",
    "loss",
    "train",
    "trainable",
    "learn",
    "mask",
    "masked",
    "ignore",
    "skip",
    "rank",
    "parent",
    "replies",
}
PROMPT = {*NAMES["instruction"], *NAMES["input"], "prompt", "system", "history", "dialog", "dialogue"}
QUESTION = {*PROMPT, *BESIDE, "user", "human", "q", "task", "request", "post", "message", "title", "text"}
REPLY = {"response", "completion", "output", "reply", "replies", "assistant", "generation", "continuation"}
ABOUT = {"id", "idx", "type", "source", "category", "model", "name", "lang", "language", "length", "len", "count"}
ABOUT |= {"token", "score", "rating", "time", "date", "format", "hash", "url", "version"}  # as in prompt_id


def lacks(text: str, value: Any) -> bool:
    """Whether `value` holds some text that `text` does not."""
    return any(part.strip() not in text for part in cells.texts(cells.unpacked(value)))


def is_long(value: Any) -> bool:
    return sum(len(text) for text in cells.texts(value) if not text.startswith("http")) >= LONG_TEXT


def whole_text(record: Record) -> str:
    return f"{record.prompt}{record.response or ''}{record.rejected or ''}{chat.as_text(record.follow_up)}"


def check_message_key(key: str, value: Any, replies: bool) -> None:
    """Refuse a key of a message that holds further messages, or that may say how the message is to be learned."""
    if cells.holds_messages(value):
        cause = "holds further messages, and a tree of replies is not read; write each path as a chat of its own"
    elif replies and not _words(key).isdisjoint(MARKS):
        cause = "is a mark that is not understood; give 'weight' 1 or 0 to say whether a message is learned"
    else:
        return
    raise ValueError(f"a message's {key!r} {cause}, or leave it out with --columns {flag('unused', key)}")


def check_columns(record: Record, columns: dict[str, Any], found: Mapping[str, str], replies: bool) -> None:
    """Refuse a record if one of its unused `columns` links it to other rows, or holds a part that it lacks."""
    for name, value in columns.items():
        is_turn = field_name(name) in cells.ROLE_KEYS and "text" in found and field_name(str(value)) in cells.ROLES
        if is_turn or (field_name(name) in LINKS and value not in (None, "")):
            raise ValueError(
                f"{name!r} makes this row one turn of a longer conversation, and rows are not joined; write each "
                f"conversation as 'messages', or read each row by itself with --columns {flag('unused', name)}"
            )
    for field, names in _gaps(record, columns, found, replies).items():
        is_whole = "text" in found or field in ("messages", "system")
        kept = whole_text(record) if is_whole else "" if field == "response" else record.prompt
        if not (lost := [name for name in dict.fromkeys(names) if lacks(kept, columns[name])]):
            continue
        advice = "write it into the record as text"
        is_transcript = field == "input" and record.is_chat  # naming an input would make one message of it
        if len(lost) == 1 and _fits(field, columns[lost[0]]) and not is_transcript:
            flags = [flag(field, lost[0])]
            if "text" in found:
                flags.append(flag("response" if field == "prompt" else "prompt", found["text"]))
            elif field == "messages":
                flags += [flag("unused", found[other]) for other in (*ASKING, "response") if other in found]
            advice = f"give --columns {' '.join(flags)} to use it"
        elif field == "response":
            advice = "of several replies, write one as 'response', or two as 'chosen' and 'rejected'"
        raise ValueError(
            f"{' and '.join(map(repr, lost))} would be left out, though it looks like part of the "
            f"{'reply' if field == 'response' else 'prompt'}; {advice}, "
            f"or leave it out with --columns {' '.join(flag('unused', name) for name in lost)}"
        )


def unknown_row(row: Mapping[str, Any]) -> ValueError:
    """The error for a row in which no column has a known name."""
    texts = [name for name, value in row.items() if isinstance(value, str) and _words(name)]
    chats = [name for name, value in row.items() if _fits("messages", value)]
    asking = [name for name in _named(row, QUESTION) if name in texts and name not in _named(row, REPLY)]
    advice = "FIELD=COLUMN"
    if len(chats) == 1:
        advice = flag("messages", chats[0])
    elif len(texts) == 1 and not any(map(cells.holds_messages, row.values())):
        advice = flag("text", texts[0])
    elif len(texts) == 2 and len(asking) == 1:
        advice = f"{flag('prompt', asking[0])} {flag('response', *set(texts) - set(asking))}"
    return ValueError(
        f"none of {reprlib.repr(list(row))} is a known field; say what they hold with --columns {advice} "
        f"(the fields are {', '.join(NAMES)})"
    )


def _gaps(record: Record, columns: dict[str, Any], found: Mapping[str, str], replies: bool) -> dict[str, list[str]]:
    """For each field that the record lacks, the unused columns that are named like it."""
    gaps: dict[str, list[str]] = {}
    if not record.is_chat and found.keys().isdisjoint(ASKING):
        gaps["prompt"] = _named(columns, PROMPT if "text" in found else QUESTION)  # a bare text is often meant
        if record.rejected is not None:
            gaps["prompt"] += [name for name, value in columns.items() if isinstance(value, str) and value[-1:] == "?"]
    elif (replies and record.response is not None) or "instruction" in found:  # beside `prompt`, rewards take them
        lists = [name for name, value in columns.items() if isinstance(value, list)]
        if replies and "messages" not in found:
            gaps["messages"] = [name for name in lists if field_name(name) in NAMES["messages"]]
        beside = [name for name in columns if field_name(name) in BESIDE]
        is_question = "instruction" in found  # elsewhere, an object under such a name tends to hold settings
        beside = [name for name in beside if is_question or not isinstance(columns[name], dict)]
        gaps["input" if isinstance(record.row.get(found.get("prompt", "")), str) else "system"] = beside
    if replies and (record.response is None or "text" in found):
        gaps["response"] = _named(columns, REPLY)
    return gaps


def _fits(field: str, value: Any) -> bool:
    """Whether a field can take the value whole."""
    if isinstance(value, str) or cells.is_texts(value):
        return field == "input" or (field != "messages" and isinstance(value, str))
    if field in ("messages", "prompt", "response"):
        with suppress(ValueError):
            others: cells.Others = []
            roles = [message.role for message in cells.messages(value, others)]
            for key, other in others:
                check_message_key(key, other, True)
            return all(one != following for one, following in pairwise(roles))  # else they may be alternatives
    return False


def _named(columns: Mapping[str, Any], words: Iterable[str]) -> list[str]:
    return [name for name in columns if not _words(name).isdisjoint(words)]


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    """A name whole and in parts, with their singulars. One that is only about a text has none."""
    parts = [field_name(name), *map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))]
    singulars = [part.removesuffix("s") for part in parts]
    return frozenset(() if singulars[-1] in ABOUT and name not in LINKS else parts + singulars)
