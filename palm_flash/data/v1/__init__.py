"""How format version 1 read, split and encoded records. It stays so that the runs and reward models of that version
go on with the same tokens, and nothing here applies to a new run unless it is given `--chat-layout 0`.
"""

from typing import Any

from palm_flash.data import chat, records
from palm_flash.data.files import Source, arguments
from palm_flash.data.records import ASSISTANT, Columns, Record, RecordFile, cells
from palm_flash.data.records.columns import parse_columns
from palm_flash.data.records.shapes import split_shared
from palm_flash.data.tables import at, field_name
from palm_flash.data.tokenizer import Tokenizer

LAYOUT = 0  # stands in place of a chat layout
FIELDS = ("text", "rating", "prompt", "response", "chosen", "rejected", "messages")


def read_file(path: Source, columns: Columns = (), replies: bool = True) -> RecordFile:
    """It knew seven fields and no marks on a message, and read a chat as plain text. It always read the replies."""
    chosen, name = parse_columns(columns), " ".join(arguments(path))
    found: list[Record] = []
    fields: dict[str, str] = {}  # {column: field}
    for where, row in (row for _, rows in records.rows_of(path, FIELDS) for row in rows):
        fields |= {column: chosen.get(field_name(column), field_name(column)) for column in row}
        with at(where):
            found.append(_record(where, {fields[key]: value for key, value in row.items() if value is not None}))
        records.check_same_shape(found[0], found[-1])
    if not found:
        raise ValueError(f"{name} holds no records; give at least one")
    used = {column: field for column, field in fields.items() if field in FIELDS}
    return RecordFile(name, found, used, [column for column in fields if column not in used], [])


def encode(
    record: Record, tokenizer: Tokenizer, seq_len: int, predicted: bool
) -> tuple[list[int], list[list[int]], bool]:
    """The prompt, the responses and whether they were cut. A response could leave as little as one prompt token."""
    prompt = tokenizer.encode(record.prompt) or [tokenizer.eos_token] * predicted
    texts = [text for text in (record.response, record.rejected) if text is not None]
    responses = [[*tokenizer.encode(text), tokenizer.eos_token] for text in texts]
    room = seq_len - max(map(len, responses), default=0)
    if len(prompt) <= room:
        return prompt, responses, False
    prompt = prompt[max(len(prompt) - (room if room > 0 else seq_len // 2), 0) :]
    return prompt, [response[: seq_len - len(prompt)] for response in responses], True


def _record(where: str, fields: dict[str, Any]) -> Record:
    def need(*names: str) -> list[Any]:
        if missing := [name for name in names if name not in fields]:
            raise ValueError(f"there is no '{missing[0]}'; add it or remove the record")
        return [fields[name] for name in names]

    if fields.keys() & {"chosen", "rejected"}:
        (prompt, chosen), (other, rejected) = (
            _exchange(fields.get("prompt", ""), s) for s in need("chosen", "rejected")
        )
        if prompt != other or not (prompt or "prompt" in fields):
            return Record(where, *split_shared(prompt + chosen, other + rejected))
        return Record(where, prompt, chosen, rejected)
    response: str | None = None
    if "response" in fields:
        prompt, response = _exchange(*need("prompt", "response"))
    elif "messages" in fields:
        prompt, response = _last_reply(_turns(fields["messages"]))
    elif "prompt" in fields:
        if "text" in fields or fields.get("rating", "") != "":
            raise ValueError("there is a 'prompt' but no 'response'; rename the reply's field to 'response'")
        prompt = fields["prompt"]
        prompt = "".join(_turns(prompt)) + ASSISTANT if isinstance(prompt, list) else cells.text(prompt)
    else:
        prompt, response = "", cells.text(*need("text"))
    return Record(where, prompt, response, rating=cells.rating(fields.get("rating", "")))


def _turns(messages: Any) -> list[str]:
    if isinstance(messages, list) and all(isinstance(item, dict) for item in messages):
        messages = [{k: v for k, v in item.items() if field_name(k) in ("role", "content")} for item in messages]
    return [chat.as_text([message]) for message in cells.messages(messages, [])]


def _last_reply(turns: list[str]) -> tuple[str, str | None]:
    for index in reversed(range(len(turns))):
        if turns[index].startswith(ASSISTANT):
            return "".join(turns[:index]) + ASSISTANT, turns[index].removeprefix(ASSISTANT)
    return "".join(turns) + ASSISTANT, None


def _exchange(prompt: Any, reply: Any) -> tuple[str, str]:
    """A prompt and its reply, either of which may be text or messages."""
    if not isinstance(prompt, list) and not isinstance(reply, list):
        return cells.text(prompt), cells.text(reply)
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}] * bool(prompt)
    before = _turns(asked) if asked else []
    turns = _turns(reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}])
    prompt, response = _last_reply(turns if set(before) <= set(turns) else before + turns)
    if response is None or not any(turn.startswith(ASSISTANT) for turn in turns):
        raise ValueError("a reply has no assistant message; add it or remove the record")
    return prompt, response
