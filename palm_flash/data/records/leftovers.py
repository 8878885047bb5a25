"""The rule for whatever else a row holds: it is used, or the user is told.

What the record does not use is listed, and long text earns a warning. What would change the record's meaning is
refused, with the flag that leaves it out. A flag that reads it is advised only where it can be read in one way.
"""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from palm_flash.data import chat
from palm_flash.data.records import cells
from palm_flash.data.records.columns import ANSWERS, ASKING, BESIDE, CHOICES, NUMBERED, PASSAGES, flag
from palm_flash.data.records.shapes import Record
from palm_flash.data.tables import NAMES, field_name

LONG_TEXT = 100  # characters
LINK = re.compile(r"(parent|(in_?)?reply_?to)(\w*id)?")  # a column that points to another row
SPEAKERS = (*chat.ROLE_KEYS, "speaker", "sender")
SPELLED_END = re.compile(r"<\|endoftext\|>|(<\|\w*(end|eot|eos)\w*\|>|</s>|<eos>|\[EOS\])\s*$", re.IGNORECASE)

UNKNOWN_MARK = "is a mark that is not understood; give 'weight' 1 or 0 to say whether a message is learned"

# Words in a name. They never choose a column, and only show that leaving it out would be a mistake.
MARKS = {*chat.WEIGHT_KEYS, "learn", "mask", "masked", "ignore", "skip", "rank", "parent", "replies"}
PROMPT = {*NAMES["instruction"], *NAMES["input"], "prompt", "system", "history", "dialog", "dialogue"}
QUESTION = {*PROMPT, *BESIDE, "user", "human", "q", "task", "request", "post", "message", "title", "text"}
REPLY = {"response", "completion", "output", "reply", "replies", "assistant", "generation", "continuation"}
ABOUT = {"id", "idx", "type", "source", "category", "model", "name", "lang", "language", "length", "len", "count"}
ABOUT |= {"token", "score", "rating", "time", "date", "format", "hash", "url", "version"}  # as in prompt_id


def lacks(text: str, value: Any) -> bool:
    """Whether `value` holds some text that `text` does not."""
    return any(part.strip() not in text for part in cells.texts(cells.unpacked(value)))


def is_long_and_lost(text: str, value: Any) -> bool:
    length = sum(len(part) for part in cells.texts(value) if not part.startswith("http"))
    return length >= LONG_TEXT and lacks(text, value)


def long_text_warning(where: str, name: str, otherwise: str) -> str:
    return (
        f"{where}: {name!r} holds long text that the model is not given; if that is meant, say so with "
        f"--columns {flag('unused', name)}, and if not, {otherwise}"
    )


def join_to_question(fields: dict[str, Any], name: str, value: Any, replies: bool) -> bool:
    """Make a passage or a list of choices part of the question beside it, unless the question already holds it."""
    asked = [fields[field] for field in ASKING if field in fields]
    is_question = "instruction" in fields or "input" in fields
    if is_question and field_name(name) in CHOICES:
        value = cells.choice_list(value)
        if cells.is_texts(value) and "response" in fields:
            fields["response"] = cells.choice(fields["response"], value)
    is_text = isinstance(value, str) or cells.is_texts(value)
    if not (is_text and asked and isinstance(asked[0], str) and lacks("\n".join(cells.texts(asked)), value)):
        return False
    text, is_passage = cells.passage(name, value), field_name(name) in PASSAGES
    if is_question:
        fields["input"] = "\n\n".join(filter(None, [fields.get("input"), text]))
        return True
    sides = {type(fields[field]) for field in ("response", "chosen", "rejected") if field in fields}
    if is_passage and replies and sides == {str} and "prompt" in fields and chat.HEADS["user"] not in asked[0]:
        fields["prompt"] = f"{text}\n\n{asked[0]}"  # first, since the response goes on from the prompt
        return True
    return False


def review(
    record: Record, found: Mapping[str, str], columns: dict[str, Any], keys: cells.Others, replies: bool
) -> Iterator[tuple[str, str]]:
    """Judge a record's unused `columns`, and the unused `keys` of its messages. Yields (subject, warning)."""
    for key, value in keys:
        _check_key(key, value, replies)
    if columns or keys:
        whole = f"{record.prompt}{record.response or ''}{record.rejected or ''}{chat.as_text(record.follow_up)}"
        _check_links(columns, found)
        if replies:
            _check_verdicts(record, columns, found)
        _check_gaps(record, whole, columns, found, replies)
        for name, value in (*columns.items(), *keys):
            if (replies or field_name(name) in PASSAGES) and is_long_and_lost(whole, value):  # the rest is for rewards
                yield name, long_text_warning(record.where, name, "name its field with --columns")
    earlier = (message.content for message in record.context if message.learned)
    for reply in filter(None, (*earlier, record.response, record.rejected)):
        if end := SPELLED_END.search(reply[-40:]):
            cause = f"the reply ends with {end[0].strip()}, which is learned as letters and not as the end token"
            yield "the end", f"{record.where}: {cause}; remove it, since every reply is given the end token"
        if reply.startswith(("[{'role'", "[{'content'", "[{'from'")):
            cause = "the reply is a list of messages as Python prints it, which is learned as letters"
            yield "the list", f"{record.where}: {cause}; write it as JSON, or save the rows as JSON lines"


def unknown_row(row: Mapping[str, Any]) -> ValueError:
    """The error for a row in which no column has a known name."""
    texts = [name for name, value in row.items() if isinstance(value, str) and _words(name)]
    chats = [name for name, value in row.items() if cells.is_chat(value)]
    asking = [name for name in _named(texts, QUESTION - {"system"}) if name not in _named(texts, REPLY)]
    advice = "FIELD=COLUMN"
    if len(texts) + len(chats) == 1 and not _named(texts, ANSWERS):  # an answer has a question somewhere
        advice = flag("text", *texts) if texts else flag("messages", *chats)
    elif len(texts) == 2 and len(asking) == 1:
        advice = f"{flag('prompt', asking[0])} {flag('response', *set(texts) - set(asking))}"
    return ValueError(
        f"none of {reprlib.repr(list(row))} is a known field; say what they hold with --columns {advice} "
        f"(the fields are {', '.join(NAMES)})"
    )


def _check_key(key: str, value: Any, replies: bool) -> None:
    """Refuse a key of a message that holds further messages, or that may say how the message is to be learned."""
    if cells.holds_messages(value):
        cause = "holds further messages, and a tree of replies is not read; write each path as a chat of its own"
    elif replies and _named([key], {*MARKS, "label"}):
        cause = UNKNOWN_MARK
    else:
        return
    raise ValueError(f"a message's {key!r} {cause}, or leave it out with --columns {flag('unused', key)}")


def _check_links(columns: dict[str, Any], found: Mapping[str, str]) -> None:
    for name, value in columns.items():
        is_turn = field_name(name) in SPEAKERS and "text" in found and field_name(str(value)) in cells.ROLES
        if is_turn or (LINK.fullmatch(field_name(name)) and value not in (None, "")):
            raise ValueError(
                f"{name!r} makes this row one turn of a longer conversation, and rows are not joined; write each "
                f"conversation as 'messages', or read each row by itself with --columns {flag('unused', name)}"
            )


def _check_verdicts(record: Record, columns: dict[str, Any], found: Mapping[str, str]) -> None:
    """Refuse a list of marks beside a chat, and a pair whose sides only say which of two other columns won."""
    for name in _named(columns, MARKS) if "messages" in found else ():
        if isinstance(marks := cells.unpacked(columns[name]), list) and 0 in marks:
            raise ValueError(f"{name!r} {UNKNOWN_MARK}, or leave it out with --columns {flag('unused', name)}")
    numbers = {spelled[2] for name in columns if (spelled := NUMBERED.fullmatch(field_name(name)))}
    if "rejected" in found and {field_name(str(record.row[found[side]])) for side in ("chosen", "rejected")} <= numbers:
        flags = f"{flag('label', found['chosen'])} {flag('unused', found['rejected'])}"
        raise ValueError(
            f"{found['chosen']!r} names one of two replies, and is no reply itself; give --columns {flags}"
        )


def _check_gaps(record: Record, whole: str, columns: dict[str, Any], found: Mapping[str, str], replies: bool) -> None:
    """Refuse a record if an unused column is named like a part of it, and holds text that the record does not."""
    for field, names in _gaps(record, columns, found, replies).items():
        is_whole = "text" in found or field in ("messages", "system")
        kept = whole if is_whole else "" if field == "response" else record.prompt
        if not (lost := [name for name in dict.fromkeys(names) if lacks(kept, columns[name])]):
            continue
        value = columns[lost[0]]
        if field == "input":  # naming an input would make one message of a transcript
            fits = not record.is_chat and (isinstance(value, str) or cells.is_texts(value))
        else:
            fits = field == "messages" or isinstance(value, str)
        flags = [flag(field, lost[0])]
        if "text" in found:
            flags.append(flag("response" if field == "prompt" else "prompt", found["text"]))
        elif field == "messages":
            flags += [flag("unused", found[other]) for other in (*ASKING, "response") if other in found]
        if fits and len(lost) == 1:
            advice = f"give --columns {' '.join(flags)} to use it"
        elif field == "response":
            advice = "of several replies, write one as 'response', or two as 'chosen' and 'rejected'"
        else:
            advice = "write it into the record as text"
        raise ValueError(
            f"{' and '.join(map(repr, lost))} would be left out, though it looks like part of the "
            f"{'reply' if field == 'response' else 'prompt'}; {advice}, "
            f"or leave it out with --columns {' '.join(flag('unused', name) for name in lost)}"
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


def _named(names: Iterable[str], words: Iterable[str]) -> list[str]:
    return [name for name in names if not _words(name).isdisjoint(words)]


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    """A name whole and in parts, with their singulars. One that is only about a text has none."""
    parts = [field_name(name), *map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))]
    singulars = [part.removesuffix("s") for part in parts]
    return frozenset(() if singulars[-1] in ABOUT and not LINK.fullmatch(name) else parts + singulars)
