"""Records for tuning and feedback. Every column is used or named as unused, and every row is read or counted."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from palm_flash.data import chat, spreadsheets
from palm_flash.data.files import BadData, Source, arguments, find_files, shown
from palm_flash.data.records import cells, leftovers
from palm_flash.data.records.columns import ANSWERS, ASKING, BESIDE, KNOWN, PASSAGES, flag, match, parse_columns
from palm_flash.data.records.holdout import hold_out
from palm_flash.data.records.shapes import Record, build
from palm_flash.data.spreadsheets import TableRow
from palm_flash.data.tables import MAX_CHARACTERS, TOO_LONG, at, field_name, read_rows, row_files
from palm_flash.data.terminal import printable

__all__ = [
    "ASSISTANT",
    "HUMAN",
    "Record",
    "RecordFile",
    "from_rows",
    "hold_out",
    "prompt_record",
    "read_file",
    "read_records",
]

HUMAN, ASSISTANT = chat.HEADS["user"], chat.HEADS["assistant"]
SPELLED_END = re.compile(r"<\|endoftext\|>|(<\|\w*(end|eot|eos)\w*\|>|</s>|<eos>|\[EOS\])\s*$", re.IGNORECASE)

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
    tables = [(" ".join(map(shown, arguments(one))), _unambiguous(rows_of(one, (*KNOWN, *chosen)))) for one in sources]
    return _read_all(tables, chosen, replies)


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
    if isinstance(row, dict):
        return row
    return dict(row) if isinstance(row, Mapping) else {"messages" if isinstance(row, list) else "prompt": row}


def _unambiguous(files: Iterable[tuple[str, Rows]]) -> Rows:
    """The rows of all files, unless one is another format under the name .txt, or ends with a spreadsheet's footer."""
    joined: Rows = []
    for suffix, rows in files:
        if suffix == ".txt" and rows:
            head = [row["prompt"] for _, row in rows[: spreadsheets.MAX_HEADER_LINE]]
            is_json = re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', " ".join(head[:3]))
            if is_json or spreadsheets.is_table(head, KNOWN):
                kind, name = ("JSON", ".jsonl or .json") if is_json else ("a table", ".csv or .tsv")
                raise BadData(f"{rows[0][0]}: this is {kind}, and a .txt is read as a prompt a line; name it {name}")
        if rows and isinstance(last := rows[-1][1], TableRow) and spreadsheets.is_footer(last):
            raise BadData(
                f"{rows[-1][0]}: this row is the sum or average of those above; remove it, or move it up if it is not"
            )
        joined += rows
    return joined


def _read_all(tables: list[tuple[str, Rows]], chosen: dict[str, str], replies: bool) -> list[RecordFile]:
    seen = [dict.fromkeys(column for _, row in rows for column in row) for _, rows in tables]
    names = dict.fromkeys(column for columns in seen for column in columns)
    wanted = {column for column, field in chosen.items() if field != "unused"}
    if names and (absent := wanted - set(map(field_name, map(str, names)))):
        paths = " ".join(path for path, _ in tables)
        raise ValueError(f"{paths} has no column {min(absent)!r}; give --columns one of {', '.join(map(repr, names))}")
    return [_Reader(chosen, replies).read(path, rows, list(columns)) for (path, rows), columns in zip(tables, seen)]


class _Reader:
    """Turns the rows of one source into records, and keeps account of what it used."""

    def __init__(self, chosen: dict[str, str], replies: bool) -> None:
        self.chosen, self.replies = chosen, replies
        self.used: dict[str, str] = {}
        self.message_keys: set[str] = set()
        self.warnings: dict[str, str] = {}  # the first of each kind

    def read(self, path: str, rows: Rows, names: list[str]) -> RecordFile:
        matched = self._matched(rows)
        binary = _check_labels(rows, matched)
        as_chat = any(
            row[found[f]] for (_, row), found in zip(rows, matched) for f in ("system", "history") if f in found
        )
        records: list[Record] = []
        empty = []
        for (where, row), found in zip(rows, matched):
            self.used |= {name: field for field, name in found.items()}
            if _is_empty(row, found, self.replies):
                empty.append(int(where.rpartition(":")[2]))
                continue
            with at(where):
                record = self._record(where, row, found, as_chat)
            if binary and record.prompt and "label" in found and cells.rating(row[found["label"]]) == 0:
                record = replace(record, undesirable=True)
            records.append(record)
            check_same_shape(records[0], record)
        if not records:
            raise ValueError(f"{path} holds no records{' that have a text' * bool(empty)}; give at least one")
        _check_pairs_have_prompts(records, self.used)
        used = {name: self.used[name] for name in names if name in self.used}
        unused = [name or "(no name)" for name in names if name not in used]
        unused += [f"a message's {key}" for key in sorted(self.message_keys)]
        return RecordFile(path, records, used, unused, empty, tuple(self.warnings.values()))

    def _matched(self, rows: Rows) -> list[dict[str, str]]:
        """{field: column} for each row. Rows that fill the same columns are matched once."""
        known: dict[tuple[str, ...], dict[str, str]] = {}
        matched = []
        for where, row in rows:
            if (names := tuple(name for name, value in row.items() if value is not None)) not in known:
                with at(where):
                    known[names] = match(names, self.chosen, self.replies)
                    if not known[names]:
                        raise leftovers.unknown_row(row)
            matched.append(dict(known[names]))
        return matched

    def _record(self, where: str, row: dict[str, Any], found: dict[str, str], as_chat: bool) -> Record:
        fields = {field: row[name] for field, name in found.items()}
        columns = {name: value for name, value in row.items() if name not in found.values()}
        if "winner" in fields:
            fields["chosen"], fields["rejected"] = (row[name] for name in cells.ranked(row, found))
        if "instruction" in fields and not (
            isinstance(fields.get("input", ""), str) or cells.is_texts(fields["input"])
        ):
            raise ValueError(
                f"{found['input']!r} is not a text or a list of texts; write it as one, "
                f"or leave it out with --columns {flag('unused', found['input'])}"
            )
        beside = [name for name in columns if field_name(name) in BESIDE and field_name(name) not in self.chosen]
        for name in sorted(beside, key=lambda name: BESIDE.index(field_name(name))):
            if self._join_to_question(fields, name, cells.unpacked(columns[name])):
                self.used[name] = "input"
                del columns[name]
        if type(fields.get("response")) in (int, float) and field_name(found["response"]) in ANSWERS:
            fields["response"] = str(fields["response"])
        rating = cells.rating(fields.get("rating", fields.get("label", "")), getattr(row, "decimal_comma", False))
        others: cells.Others = []
        record = replace(build(where, fields, others, as_chat), rating=rating, row=row, columns=columns)
        self._check_leftovers(record, found, others)
        if "response" in fields and not (fields.keys() & set(ASKING) or record.context):
            raise ValueError("there is no 'prompt'; add it, or name its column with --columns prompt=COLUMN")
        if rating is not None and record.response is None:
            raise ValueError("there is a 'rating' but no 'response' to rate; add it or remove the rating")
        if len(record.prompt) + len(record.response or "") + len(record.rejected or "") > MAX_CHARACTERS:
            raise ValueError(TOO_LONG.format(MAX_CHARACTERS))
        for reply in record.response, record.rejected:
            if reply and (end := SPELLED_END.search(reply, max(len(reply) - 40, 0))):
                self.warnings.setdefault(
                    "",
                    f"{where}: the reply ends with {end[0].strip()}, which is learned as letters and not as the end "
                    "token; remove it, since every reply is given the end token",
                )
        return record

    def _join_to_question(self, fields: dict[str, Any], name: str, value: Any) -> bool:
        """Make a passage or a list of choices part of the question beside it, unless the question already holds it."""
        asked = [fields[field] for field in ASKING if field in fields]
        if not (isinstance(value, str) or cells.is_texts(value)) or not asked:
            return False
        if not leftovers.lacks("\n".join(cells.texts(asked)), value):
            return False
        text = value if isinstance(value, str) else "\n".join(value)
        if isinstance(asked[0], str) and fields.keys() & {"instruction", "input"}:
            fields["input"] = "\n\n".join(filter(None, ["\n".join(cells.texts(fields.get("input"))), text]))
            if isinstance(value, list) and field_name(name) not in PASSAGES and "response" in fields:
                fields["response"] = cells.choice(fields["response"], value)
            return True
        replies = [fields[field] for field in ("response", "chosen", "rejected") if field in fields]
        is_plain = all(isinstance(part, str) for part in asked + replies) and HUMAN not in asked[0]
        if is_plain and "prompt" in fields and self.replies and replies and field_name(name) in PASSAGES:
            fields["prompt"] = f"{text}\n\n{asked[0]}"  # first, since the response goes on from the prompt
            return True
        return False

    def _check_leftovers(self, record: Record, found: dict[str, str], others: cells.Others) -> None:
        self.message_keys.update(key for key, _ in others)
        others = [(key, value) for key, value in others if field_name(key) not in self.chosen]
        columns = {name: value for name, value in record.columns.items() if field_name(name) not in self.chosen}
        for key, value in others:
            leftovers.check_message_key(key, value, self.replies)
        if columns:
            leftovers.check_columns(record, columns, found, self.replies)
        for name, value in (*columns.items(), *others):
            if name in self.warnings or not (self.replies or field_name(name) in PASSAGES):  # the rest is for rewards
                continue
            if leftovers.is_long(value) and leftovers.lacks(leftovers.whole_text(record), value):
                self.warnings[name] = (
                    f"{record.where}: {name!r} holds long text that the model is not given; if that is meant, "
                    f"say so with --columns {flag('unused', name)}, and if not, name its field with --columns"
                )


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
            raise ValueError(f"{lacks.where}: there is no '{name}', though {has.where} has one; give all one shape")


def _check_pairs_have_prompts(records: list[Record], used: dict[str, str]) -> None:
    columns = [name for name, field in used.items() if field in ASKING]

    def has_prompt(record: Record) -> bool:
        return any(map(record.row.get, columns)) or any(message.role == "user" for message in record.context)

    lacking = [record for record in records if record.rejected is not None and not has_prompt(record)]
    if columns and 0 < len(lacking) < len(records):
        raise ValueError(f"{lacking[0].where}: there is no {columns[0]!r}, though other pairs have one; add it")
