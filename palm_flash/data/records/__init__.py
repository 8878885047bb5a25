"""Records for tuning and feedback. Every column is used or named as unused, and every row is read or counted."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from palm_flash.data import chat, spreadsheets
from palm_flash.data.files import BadData, Source, arguments, find_files, shown
from palm_flash.data.records import cells, leftovers
from palm_flash.data.records.columns import ANSWERS, ASKING, BESIDE, PASSAGES, match, parse_columns
from palm_flash.data.records.holdout import hold_out as hold_out
from palm_flash.data.records.shapes import Record as Record
from palm_flash.data.records.shapes import build
from palm_flash.data.spreadsheets import TableRow
from palm_flash.data.tables import KNOWN, MAX_CHARACTERS, TOO_LONG, at, field_name, read_rows, row_files
from palm_flash.data.terminal import printable
from palm_flash.waiting import waiting_for

HUMAN, ASSISTANT = chat.HEADS["user"], chat.HEADS["assistant"]
# How a list of messages begins, as JSON in a table's cell.
MESSAGES = re.compile(rf'\[\s*\{{.*?"(role|from)":\s*"({"|".join(chat.ROLES)})"', re.DOTALL)
UNREAD_BY_VERSION_2 = (*BESIDE, "loss_weight", "loss_scale", "trainable")

Columns = str | Iterable[str] | None  # FIELD=COLUMN words
Rows = list[tuple[str, dict[str, Any]]]  # ("file:line", row)


@dataclass(frozen=True)
class RecordFile:
    path: str
    records: list[Record]
    used: dict[str, str]  # {column: field}
    unused: list[str]
    empty: list[int]  # the lines that were skipped for having no text
    warnings: tuple[str, ...] = ()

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
        """The shape, the columns and any warnings, for a command that has no use for the fields in `without`."""
        spare = [name for name, field in self.used.items() if field in without]
        used = (n if field_name(n) == f else f"{n} (as {f})" for n, f in self.used.items() if n not in spare)
        text = f"{self.path}: {len(self.records)} {self.shape}; columns used: {', '.join(used)}; "
        text += f"{others}: {', '.join(spare + self.unused) or 'none'}"
        if self.empty:
            text += f"; {len(self.empty)} skipped as empty, the first at line {self.empty[0]}"
        return printable("\nwarning: ".join([text, *self.warnings]))


def read_records(path: Source, columns: Columns = (), replies: bool = True) -> list[Record]:
    """Every record, all of one shape. A bad record is an error by file and line, and an empty one a warning."""
    file = read_file(path, columns, replies)
    if file.empty or file.warnings:
        warnings.warn(file.describe(), stacklevel=2)
    return file.records


def read_file(path: Source, columns: Columns = (), replies: bool = True) -> RecordFile:
    """The records of a file, folder, glob or URL, or of several joined. Without `replies` only the prompts matter."""
    return read_sources([path], columns, replies)[0]


def read_sources(sources: Iterable[Source], columns: Columns = (), replies: bool = True) -> list[RecordFile]:
    """For `--mix`: each source by itself, in a shape of its own. `columns` applies to those that have the column."""
    chosen = parse_columns(columns)
    with waiting_for("the records to be read"):
        tables = [(" ".join(map(shown, arguments(one))), _checked(rows_of(one, (*KNOWN, *chosen)))) for one in sources]
        return _read_all(tables, chosen, replies)


def read_file_as_version_2(path: Source, columns: Columns = (), replies: bool = True) -> RecordFile:
    """`read_file`, less what format version 2 did not read. Its hash shows that a run of that version has its data."""
    chosen = parse_columns(columns)
    rows = [row for _, rows in rows_of(path, (*KNOWN, *chosen)) for row in rows]
    return _read(str(path), rows, chosen, replies, UNREAD_BY_VERSION_2)


def from_rows(rows: Iterable[Any], columns: Columns = (), replies: bool = True, name: str = "records") -> RecordFile:
    """`read_file` for rows in memory, such as a list of dicts or a `datasets.Dataset`. Errors give the row, from 1."""
    if isinstance(rows, str | bytes) or hasattr(rows, "keys"):
        raise ValueError(f"{name} is a {type(rows).__name__}; give a list with a dict for each record")
    table = [(f"{name}:{number}", _as_dict(row)) for number, row in enumerate(rows, 1)]
    return _read_all([(name, table)], parse_columns(columns), replies)[0]


def prompt_record(prompt: str | list[dict[str, Any]], where: str = "") -> Record:
    """A prompt that is given in Python, as text or as a list of role and content."""
    return replace(build(where, {"prompt": prompt}, [], as_chat=False), row={"prompt": prompt})


def rows_of(source: Source, names: Collection[str]) -> Iterator[tuple[str, Rows]]:
    """The suffix and the rows of each file."""
    for file in row_files(find_files(source)):
        yield file.suffix, [(f"{file.name}:{line}", _as_dict(row)) for line, row in read_rows(file, names)]


def _as_dict(row: Any) -> dict[str, Any]:
    if isinstance(row, TableRow):
        return row
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    return {"messages" if isinstance(row, list) else "prompt": row}


def _checked(files: Iterable[tuple[str, Rows]]) -> Rows:
    """The rows of all files, with a table's messages parsed. A misnamed .txt, or a footer, is refused."""
    joined: Rows = []
    for suffix, rows in files:
        if suffix == ".txt" and rows:
            head = [row["prompt"] for _, row in rows[: spreadsheets.MAX_HEADER_LINE]]
            is_json = re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', " ".join(head[:3]))
            if is_json or spreadsheets.is_table(head, KNOWN):
                kind, name = ("JSON", ".jsonl or .json") if is_json else ("a table", ".csv or .tsv")
                raise BadData(f"{rows[0][0]}: this is {kind}, and a .txt is read as a prompt a line; name it {name}")
        if rows and isinstance(last := rows[-1][1], TableRow):
            if spreadsheets.is_footer(last):
                cause = "this row is the sum or average of those above"
                raise BadData(f"{rows[-1][0]}: {cause}; remove it, or if it is a record, move it up")
            for _, row in rows:
                for name in row.keys() - {"text", *PASSAGES}:  # those may well quote a chat
                    if MESSAGES.match(row[name]):
                        row[name] = cells.unpacked(row[name])
        joined += rows
    return joined


def _read_all(tables: list[tuple[str, Rows]], chosen: dict[str, str], replies: bool) -> list[RecordFile]:
    names = dict.fromkeys(column for _, rows in tables for _, row in rows for column in row)
    wanted = {column for column, field in chosen.items() if field != "unused"}
    if names and (absent := wanted - set(map(field_name, names))):
        paths = " ".join(path for path, _ in tables)
        raise ValueError(f"{paths} has no column {min(absent)!r}; give --columns one of {', '.join(map(repr, names))}")
    return [_read(path, rows, chosen, replies) for path, rows in tables]


def _read(path: str, rows: Rows, chosen: dict[str, str], replies: bool, skip: Collection[str] = ()) -> RecordFile:
    """Turn the rows of one source into records. The columns and message keys in `skip` are left out on purpose."""
    skip = {*skip, *(name for name, field in chosen.items() if field == "unused")}
    matched = list(_matched(rows, chosen, replies))
    binary = _check_labels(rows, matched)
    as_chat = any(row[found[f]] for (_, row), found in zip(rows, matched) for f in ("system", "history") if f in found)
    records, empty, used, keys, notes = [], [], dict[str, str](), set[str](), dict[str, str]()
    for (where, row), found in zip(rows, matched):
        used |= {name: field for field, name in found.items()}
        if "winner" in found:  # which of the two is chosen differs from row to row
            used |= dict.fromkeys((found["chosen"], found["rejected"]), "reply")
        if _is_empty(row, found, replies):
            empty.append(int(where.rpartition(":")[2]))
            continue
        others: cells.Others = []
        with at(where):
            record = _record(where, row, found, skip, replies, others, as_chat)
            columns = {name: value for name, value in record.columns.items() if field_name(name) not in skip}
            unknown = [(key, value) for key, value in others if field_name(key) not in skip]
            notes = dict(leftovers.review(record, found, columns, unknown, replies)) | notes  # the first of each kind
            _check_complete(record, found)
        used |= dict.fromkeys(row.keys() - record.columns.keys() - used.keys(), "input")  # joined to the question
        keys.update(key for key, _ in others)
        if binary and record.prompt and "label" in found and cells.rating(row[found["label"]]) == 0:
            record = replace(record, undesirable=True)
        records.append(record)
        check_same_shape(records[0], record)
    if not records:
        raise ValueError(f"{path} holds no records{' that have a text' * bool(empty)}; give at least one")
    _check_pairs_have_prompts(records, used)
    names = dict.fromkeys(name for _, row in rows for name in row)
    unused = [name or "(no name)" for name in names if name not in used] + [f"a message's {k}" for k in sorted(keys)]
    return RecordFile(path, records, {n: used[n] for n in names if n in used}, unused, empty, tuple(notes.values()))


def _matched(rows: Rows, chosen: dict[str, str], replies: bool) -> Iterator[dict[str, str]]:
    """{field: column} for each row. Rows that fill the same columns are matched once."""
    matching = cache(lambda names: match(names, chosen, replies))
    for where, row in rows:
        with at(where):
            if not (found := matching(tuple(name for name, value in row.items() if value is not None))):
                raise leftovers.unknown_row(row)
        yield dict(found)


def _record(
    where: str, row: dict[str, Any], found: dict[str, str], skip: Collection[str], replies: bool,
    others: cells.Others, as_chat: bool,
) -> Record:  # fmt: skip
    fields = {field: row[name] for field, name in found.items()}
    columns = {name: value for name, value in row.items() if name not in found.values()}
    if "winner" in fields:
        fields["chosen"], fields["rejected"] = (row[name] for name in cells.ranked(row, found))
    if marks := [key for key in chat.WEIGHT_KEYS if key in skip]:
        fields |= {field: cells.unpacked(fields[field]) for field in ("messages", "history") if field in fields}
        fields = cells.without(fields, marks)
    if "input" in fields and (fields.keys() & {"prompt", "instruction"} or cells.is_texts(fields["input"])):
        fields["input"] = cells.passage(found["input"], fields["input"])
    if "instruction" in fields and "choices" not in skip and (letters := cells.lettered(row)):
        columns["choices"] = [columns.pop(name) for name in letters if name in columns]
    beside = [name for name in columns if field_name(name) in BESIDE and field_name(name) not in skip]
    for name in sorted(beside, key=lambda name: BESIDE.index(field_name(name))):
        if leftovers.join_to_question(fields, name, cells.unpacked(columns[name]), replies):
            del columns[name]
    if type(fields.get("response")) in (int, float) and field_name(found["response"]) in ANSWERS:
        fields["response"] = str(fields["response"])
    rating = cells.rating(fields.get("rating", fields.get("label", "")), getattr(row, "decimal_comma", False))
    return replace(build(where, fields, others, as_chat), rating=rating, row=row, columns=columns)


def _check_complete(record: Record, found: dict[str, str]) -> None:
    if "response" in found and not (found.keys() & set(ASKING) or record.context):
        raise ValueError("there is no 'prompt'; add it, or name its column with --columns prompt=COLUMN")
    if record.rating is not None and record.response is None:
        raise ValueError("there is a 'rating' but no 'response' to rate; add it or remove the rating")
    if len(record.prompt) + len(record.response or "") + len(record.rejected or "") > MAX_CHARACTERS:
        raise ValueError(TOO_LONG.format(MAX_CHARACTERS))


def _check_labels(rows: Rows, matched: list[dict[str, str]]) -> bool:
    """Whether the labels are true and false, as in KTO. Other numbers may be ratings, and words are left unused."""
    labelled, numbers = [(row, found) for (_, row), found in zip(rows, matched) if "label" in found], []
    for row, found in labelled:
        with suppress(ValueError):
            numbers.append(cells.rating(row[found["label"]]))
    has_numbers = bool(set(numbers) - {None})
    binary = has_numbers and len(numbers) == len(labelled) and set(numbers) <= {0, 1, None}
    for _, found in labelled:
        if not binary and ("rating" in found or not has_numbers):
            del found["label"]
    return binary


def _is_empty(row: dict[str, Any], found: dict[str, str], replies: bool) -> bool:
    blank = {field for field, name in found.items() if isinstance(row[name], str) and not row[name].strip()}
    if replies and isinstance(row, TableRow) and "response" in blank:  # in a table, that is how a value is missing
        return True
    return bool(blank - {"chosen", "rejected"}) and not (found.keys() - blank - {"rating", "label", "system"})


def check_same_shape(first: Record, last: Record) -> None:
    for name in ("response", "rejected", "rating"):
        if (getattr(first, name) is None) != (getattr(last, name) is None):
            lacks, has = (first, last) if getattr(first, name) is None else (last, first)
            raise ValueError(f"{lacks.where}: there is no '{name}', though {has.where} has one; give it to all or none")


def _check_pairs_have_prompts(records: list[Record], used: dict[str, str]) -> None:
    columns = [name for name, field in used.items() if field in ASKING]

    def has_prompt(record: Record) -> bool:
        return any(map(record.row.get, columns)) or any(message.role == "user" for message in record.context)

    lacking = [record for record in records if record.rejected is not None and not has_prompt(record)]
    if columns and 0 < len(lacking) < len(records):
        raise ValueError(f"{lacking[0].where}: there is no {columns[0]!r}, though other pairs have one; add it")
