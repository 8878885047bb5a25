"""A file of records for tuning and feedback. Every column is used or named as unused, and every row read or counted."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from palm_flash.data import cells, chat
from palm_flash.data import columns as names
from palm_flash.data.columns import FIELDS, field_name, flag, resembling
from palm_flash.data.holdout import hold_out
from palm_flash.data.shapes import Record, build
from palm_flash.data.spreadsheets import TableRow
from palm_flash.data.tables import MAX_CHARACTERS, TOO_LONG, RowError, read_rows

__all__ = ["ASSISTANT", "HUMAN", "Record", "RecordFile", "hold_out", "prompt_record", "read_file", "read_records"]

HUMAN, ASSISTANT = chat.HEADS["user"], chat.HEADS["assistant"]
ASKING = ("prompt", "instruction", "input", "messages")  # the fields that may hold a question
Columns = str | Iterable[str] | None  # FIELD=COLUMN words


@dataclass(frozen=True)
class RecordFile:
    path: str
    records: list[Record]
    used: dict[str, str]  # {column: field}
    unused: list[str]
    empty: list[int]  # the lines that were skipped for having no text

    @property
    def shape(self) -> str:
        first, chats = self.records[0], any(record.is_chat for record in self.records)
        if first.rejected is not None:
            return "pairs of chats" if chats else "pairs"
        if first.response is None:
            return "chat prompts" if chats else "prompts"
        kind = "chats" if chats else "texts" if "text" in self.used.values() else "prompts and responses"
        return kind if first.rating is None else f"rated {kind}"

    def describe(self, without: Iterable[str] = (), others: str = "unused") -> str:
        """The shape and the columns, for a command that has no use for the fields in `without`."""
        spare = [name for name, field in self.used.items() if field in without]
        used = (n if field_name(n) == f else f"{n} (as {f})" for n, f in self.used.items() if n not in spare)
        text = f"{self.path}: {len(self.records)} {self.shape}; columns used: {', '.join(used)}; "
        text += f"{others}: {', '.join(spare + self.unused) or 'none'}"
        return text + (f"; {len(self.empty)} skipped as empty, the first at line {self.empty[0]}" if self.empty else "")


def read_records(path: str | Path, columns: Columns = (), replies: bool = True) -> list[Record]:
    """Every record of a file, all of one shape. A bad record is an error by file and line, an empty one a warning."""
    file = read_file(path, columns, replies)
    if file.empty:
        warnings.warn(file.describe(), stacklevel=2)
    return file.records


def read_file(path: str | Path, columns: Columns = (), replies: bool = True, released: bool = False) -> RecordFile:
    """Without `replies` only the prompts matter. `released` reads as version 1 did, for the runs that it began."""
    known = FIELDS if released else (*names.KNOWN, *names.parse_columns(columns))
    return _read(str(path), read_rows(Path(path).expanduser(), known, released), columns, replies, released)


def from_rows(rows: Iterable[Any], columns: Columns = (), replies: bool = True, name: str = "records") -> RecordFile:
    """`read_file` for rows in memory, such as a list of dicts or a `datasets.Dataset`. Errors give the row, from 1."""
    if isinstance(rows, str | bytes | dict):
        raise ValueError(f"{name} is a {type(rows).__name__}; give a list with a dict for each record")
    return _read(name, enumerate(rows, 1), columns, replies, False)


def _read(path: str, source: Iterable[tuple[int, Any]], columns: Columns, replies: bool, released: bool) -> RecordFile:
    chosen, rows = names.parse_columns(columns), []
    try:
        for line, row in source:
            with _at(line):
                row = row if isinstance(row, dict) else {"messages" if isinstance(row, list) else "prompt": row}
                row = _as_released(row) if released else row
                rows.append((line, row, names.match(row, chosen, replies or released)))
        seen = dict.fromkeys(name for _, row, _ in rows for name in row)
        if rows and (absent := chosen.keys() - set(map(field_name, seen))):
            raise ValueError(
                f"{path} has no column {min(absent)!r}; give --columns one of {', '.join(map(repr, seen))}"
            )
        binary = _check_labels(rows)
        as_chat = any(row[found[f]] for _, row, found in rows for f in ("system", "history") if f in found)
        records, empty, ignored = [], [], set[str]()
        for line, row, found in rows:
            with _at(line):
                if not released and _is_empty(row, found, replies):
                    empty.append(line)
                    continue
                record = _record(f"{path}:{line}", row, found, ignored, as_chat, released)
                if not released:
                    _check_nothing_lost(record, found, chosen, replies)
            if binary and record.prompt and "label" in found and cells.rating(row[found["label"]]) == 0:
                record = replace(record, undesirable=True)
            records.append(record)
            _check_same_shape(records[0], record)
    except RowError as error:
        raise ValueError(f"{path}:{error.line}: {error}") from None
    if not records:
        raise ValueError(f"{path} holds no records{' that have a text' * bool(empty)}; give a file with at least one")
    used = {name: field for _, _, found in rows for field, name in found.items()}
    if not released:
        _check_pairs_have_prompts(records, used)
    unused = [name or "(no name)" for name in seen if name not in used] + [f"a message's {k}" for k in sorted(ignored)]
    return RecordFile(str(path), records, {name: used[name] for name in seen if name in used}, unused, empty)


def prompt_record(prompt: str | list[dict[str, Any]], where: str = "") -> Record:
    """A prompt that is given in Python, as text or as a list of role and content."""
    return replace(build(where, {"prompt": prompt}, set(), as_chat=False), row={"prompt": prompt})


@contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RowError(line, str(error)) from None


def _as_released(row: dict[str, Any]) -> dict[str, Any]:
    """What version 1 saw of a row."""
    row = {field_name(name): value for name, value in row.items() if field_name(name) in FIELDS and value is not None}
    if row.keys() & {"chosen", "rejected", "response"}:
        row.pop("messages", None)
    for name, value in row.items():
        if isinstance(value, list):
            row[name] = [{k: v for k, v in m.items() if field_name(k) in ("role", "content")} for m in value]
    return row


def _check_labels(rows: list[tuple[int, dict[str, Any], dict[str, str]]]) -> bool:
    """Whether the labels are true and false, as in KTO. Other numbers may be ratings, and words are left unused."""
    labelled, numbers = [(row, found) for _, row, found in rows if "label" in found], []
    for row, found in labelled:
        with suppress(ValueError):
            numbers.append(cells.rating(row[found["label"]]))
    binary = len(numbers) == len(labelled) and {None} != set(numbers) <= {0, 1, None}
    for _, found in labelled:
        if not binary and ("rating" in found or set(numbers) <= {None}):
            del found["label"]
    return binary


def _is_empty(row: dict[str, Any], found: dict[str, str], replies: bool) -> bool:
    blank = {field for field, name in found.items() if isinstance(row[name], str) and not row[name].strip()}
    if replies and isinstance(row, TableRow) and "response" in blank:  # in a table, that is how a value is missing
        return True
    return not (found.keys() - blank - {"rating", "label", "system"}) and bool(blank - {"chosen", "rejected"})


def _record(
    where: str, row: dict[str, Any], found: dict[str, str], ignored: set[str], as_chat: bool, released: bool
) -> Record:
    fields = {field: row[name] for field, name in found.items()}
    if type(fields.get("response")) in (int, float) and field_name(found["response"]) in names.ANSWERS:
        fields["response"] = str(fields["response"])
    columns = {name: value for name, value in row.items() if name not in found.values()}
    value = fields.get("rating", fields.get("label", ""))
    if getattr(row, "decimal_comma", False):
        if not released and re.fullmatch(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*", value):
            raise ValueError(f"the point in the rating {value} is ambiguous beside semicolons; use a comma or nothing")
        value = value.replace(",", ".")
    record, rating = build(where, fields, ignored, as_chat, released), cells.rating(value)
    if "response" in fields and not (fields.keys() & set(ASKING) or record.context):
        other = resembling(columns, names.PAIR_PROMPT_WORDS) or ["COLUMN"]
        raise ValueError(f"there is no 'prompt'; add it, or name its column with --columns {flag('prompt', other[0])}")
    if rating is not None and record.response is None:
        raise ValueError("there is a 'rating' but no 'response' to rate; add it or remove the rating")
    if len(record.prompt) + len(record.response or "") + len(record.rejected or "") > MAX_CHARACTERS:
        raise ValueError(TOO_LONG)
    if released:
        return Record(where, record.prompt, record.response, record.rejected, rating)
    return replace(record, rating=rating, row=row, columns=columns)


def _check_nothing_lost(record: Record, found: dict[str, str], chosen: dict[str, str], replies: bool) -> None:
    """Refuse a record of which an unused column seems to be a part, unless the record already holds its text."""
    columns = {name: value for name, value in record.columns.items() if field_name(name) not in chosen}
    for field, name in _suspects(record, columns, found, replies) if columns else ():
        kept = record.prompt * (field != "response")
        if "text" in found or field in ("messages", "system"):
            kept += f"{record.response or ''}{record.rejected or ''}{chat.as_text(record.follow_up)}"
        if (texts := cells.contents(columns[name])) is not None and all(text.strip() in kept for text in texts):
            continue
        flags = [flag(field, name)]
        if "text" in found:
            flags.append(flag("response" if field == "prompt" else "prompt", found["text"]))
        elif field == "messages":
            flags += [flag("unused", found[f]) for f in ("prompt", "instruction", "input", "response") if f in found]
        raise ValueError(
            f"the column {name!r} would be left out, and looks like a {'reply' if field == 'response' else 'prompt'}; "
            f"give --columns {' '.join(flags)} to use it, or --columns {flag('unused', name)}"
        )


def _suspects(record: Record, columns: dict[str, Any], found: dict[str, str], replies: bool) -> list[tuple[str, str]]:
    """(field, column) for the unused columns that could fill a gap in the record."""
    suspects: list[tuple[str, str]] = []
    if not record.is_chat and not found.keys() & set(ASKING):
        suspects += [("prompt", name) for name in resembling(columns, names.PROMPT_WORDS)]
        if record.rejected is not None:  # a bare text is often meant, and a pair of bare answers seldom
            asking = [name for name, value in columns.items() if isinstance(value, str) and value.endswith("?")]
            suspects += [("prompt", name) for name in resembling(columns, names.PAIR_PROMPT_WORDS) + asking]
    elif (replies and record.response is not None) or "instruction" in found:  # beside `prompt`, rewards take them
        field = "system" if "messages" in found else "input"
        for name, value in columns.items():
            is_chat = isinstance(value, list) and field_name(name) in names.NAMES["messages"] and field == "input"
            if ((is_chat and replies) or field_name(name) in names.PARTS) and cells.contents(value):
                suspects.append(("messages" if is_chat else field, name))
    if replies and (record.response is None or "text" in found):
        suspects += [("response", name) for name in resembling(columns, names.REPLY_WORDS)]
    return suspects


def _check_same_shape(first: Record, last: Record) -> None:
    for name in ("response", "rejected", "rating"):
        if (getattr(first, name) is None) != (getattr(last, name) is None):
            lacks, has = (first, last) if getattr(first, name) is None else (last, first)
            raise ValueError(f"{lacks.where}: there is no '{name}', though {has.where} has one; give all one shape")


def _check_pairs_have_prompts(records: list[Record], used: dict[str, str]) -> None:
    columns = [name for name, field in used.items() if field in ASKING]

    def has_prompt(record: Record) -> bool:
        return any(map(record.row.get, columns)) or any(message.role == "user" for message in record.context)

    lacking = [record for record in records if record.rejected is not None and not has_prompt(record)]
    if columns and 0 < len(lacking) < len(records):
        raise ValueError(f"{lacking[0].where}: there is no {columns[0]!r}, though other pairs have one; add it")
