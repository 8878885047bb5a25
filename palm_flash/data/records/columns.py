"""Which column of a row holds what: the names of TRL, Alpaca, ShareGPT, OpenAI and others, and `--columns`."""

import re
from collections.abc import Iterable, Mapping, Sequence

from palm_flash.data.tables import KNOWN, NAMES, field_name

ASKING = ("prompt", "instruction", "input", "messages")  # the fields that may hold a question
ANSWERS = ("solution", "answer", "ground_truth", "reference", "target")  # as often for a reward to check as to learn
PASSAGES = (*NAMES["input"], "passage", "article")
CHOICES = ("choices", "options")
BESIDE = (*NAMES["instruction"], *PASSAGES, *CHOICES)  # beside a question, these columns are part of it
NUMBERED = re.compile(r"(response|completion|output|answer|reply|summary)[ _-]?([012ab])")  # as in output_1, output_2
VERDICTS = ("label", "preference", "winner")  # say which of two numbered replies is the better


def parse_columns(columns: str | Iterable[str] | None, fields: Mapping[str, Sequence[str]] = NAMES) -> dict[str, str]:
    """FIELD=COLUMN words as {column: field}. The fields `unused` and `passage` may be given for several columns."""
    chosen: dict[str, str] = {}
    if isinstance(columns, Mapping):
        columns = [f"{field}={column}" for field, column in columns.items()]
    for word in [columns] if isinstance(columns, str) else columns or ():
        name, _, column = map(field_name, word.partition("="))
        field = next((field for field, names in fields.items() if name in names), name)
        if field not in (*fields, "unused") or not column:
            raise ValueError(f"--columns {word}: give FIELD=COLUMN, with a field from {', '.join(fields)} or unused")
        if column in chosen or (field not in ("unused", "passage") and field in chosen.values()):
            raise ValueError(f"--columns {word}: that field or column is given twice; keep one")
        chosen[column] = field
    return chosen


def match(names: Sequence[str], chosen: Mapping[str, str], replies: bool = True) -> dict[str, str]:
    """{field: column} for the columns that make up a record. Without `replies`, only the prompt is looked for."""
    free = {field_name(name): name for name in names}
    if sum(name in KNOWN for name in free) < sum(field_name(name) in KNOWN for name in names):
        raise ValueError("two fields differ only in case or spaces; rename one")
    found = {chosen[name]: free.pop(name) for name in chosen if name in free}
    found.pop("unused", None)

    def has(*fields: str) -> bool:
        return any(field in found for field in fields)

    def take(field: str, count: int | None = None) -> bool:
        if field not in found and (name := next((n for n in NAMES[field][:count] if n in free), None)):
            found[field] = free.pop(name)
        return field in found

    if not has("response", "text") and take("chosen") | take("rejected"):
        if not has("chosen") and "response" in free:  # ms-swift's pairs
            found["chosen"] = free.pop("response")
        for side, other in ("chosen", "rejected"), ("rejected", "chosen"):
            if not has(other) and field_name(found.get(side, side)) not in (side, *chosen):
                del found[side]  # under another name, one side alone is only a column
    numbered = [spelled for name in free if (spelled := NUMBERED.fullmatch(name))]
    is_open = (
        replies and not has("response", "chosen", "rejected", "text") and free.keys().isdisjoint(NAMES["response"])
    )
    if is_open and len(numbered) == 2 and numbered[0][1] == numbered[1][1]:
        first, second = (free.pop(spelled[0]) for spelled in numbered)
        if not (verdict := found.pop("label", None) or next((free.pop(n) for n in VERDICTS if n in free), None)):
            raise ValueError(
                f"{first!r} and {second!r} are two replies, and nothing says which is the better; name the column "
                "that does with --columns label=COLUMN, or if it is always the same one, give chosen= and rejected="
            )
        found |= {"chosen": first, "rejected": second, "winner": verdict}  # until each row's verdict is read
    replied = has("response", "chosen", "rejected") or (not has("text") and take("response", 1))
    for field in ("prompt", "instruction", "messages") if replied else ("messages", "prompt", "instruction"):
        if not has("prompt", "instruction", "messages", "text"):
            take(field)
    if has("instruction") or (not has("prompt", "messages", "text") and (replied or "text" not in free)):
        take("input")
    if has("prompt", "instruction", "input") and not replied and replies:
        replied = take("response", 3 if has("prompt") else None)
    if not replied and not has("messages"):
        take("text")
    if not found and replies:
        replied = take("response")  # it holds the whole chat, or else the error is about the missing prompt
    if replied or has(*ASKING):
        take("system")
        take("history")
    if replies and not has("chosen", "rejected"):
        take("rating")
        if replied or has("text", "messages"):
            take("label")
    if has("text") and has("prompt", "instruction", "input"):
        prompt = found.get("prompt") or found.get("instruction") or found["input"]
        raise ValueError(
            f"{found['text']!r} beside {prompt!r} is ambiguous; "
            f"give --columns {flag('response', found['text'])}, or --columns {flag('unused', found['text'])}"
        )
    return found


def flag(field: str, column: str) -> str:
    word = f"{field}={' '.join(column.splitlines())}"
    return word if re.fullmatch(r"[\w=.-]+", word) else repr(word)
