"""Rows from a user's file (JSON Lines, JSON, CSV, TSV, Parquet or plain lines), each with the line it starts on."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from palm_flash.extras import require

FIELDS = ("text", "rating", "prompt", "response", "chosen", "rejected", "messages")
MAX_CHARACTERS = 1_000_000  # in one record, as the file spells it
MAX_NESTING = 32
MAX_HEADER_LINE = 20

TOO_LONG = f"the record has more than {MAX_CHARACTERS:,} characters; shorten or split it"
TOO_DEEP = f"the record is nested more than {MAX_NESTING} deep; flatten it"

Rows = Iterator[tuple[int, Any]]


class RowError(ValueError):
    """A fault in the row that starts at `line`."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_rows(path: Path) -> Rows:
    """(line, row) for each row that is not blank. A table's row is a dict; its cells stay text."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": _csv, ".tsv": _csv, ".txt": _txt}
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"there is no file {path}; give one file of records")
    if name.endswith(".parquet"):
        yield from _parquet(path)
        return
    if suffix not in readers:
        raise ValueError(f"{path} is not of a known type; save it as {', '.join(readers)} or .parquet")
    opener: Any = gzip.open if name.endswith(".gz") else open
    try:
        # Bytes that are not UTF-8 come through as surrogates, so that the error can name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from readers[suffix](file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}); replace it with a whole copy") from error


def field_name(header: str) -> str:
    return header.replace("\ufeff", "").strip().lower()


def _check_text(line: int, text: str) -> None:
    if bad := re.search("[\0\udc80-\udcff]", text):
        cause = "holds a NUL byte, as UTF-16 and binary files do" if bad[0] == "\0" else "is not UTF-8"
        raise RowError(line + text.count("\n", 0, bad.start()), f"the text {cause}; save the file as UTF-8 text")
    if len(text.removesuffix("\n")) > MAX_CHARACTERS:
        raise RowError(line, TOO_LONG)


def _lines(file: IO[str]) -> Iterator[str]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        _check_text(line, text)
        yield text.removeprefix("\ufeff")  # files joined end to end keep their byte-order marks


def _txt(file: IO[str]) -> Rows:
    return ((line, text.removesuffix("\n")) for line, text in enumerate(_lines(file), 1) if text.strip())


def _json_lines(file: IO[str]) -> Rows:
    for line, text in _txt(file):
        if (text := text.strip()) in ("[", "{"):
            raise RowError(line, "this JSON spans several lines; name the file .json, or put one record on each line")
        row, end = _json_value(line, text, 0)
        if end < len(text):
            raise RowError(line, "there is more after the JSON value; put one record on each line, with no comma")
        yield line, row


def _json(file: IO[str]) -> Rows:
    """An array, or objects one after another. A window slides over the file, so one huge record is never loaded."""
    grammar = {"start": {"[": "item"}, "item": {"]": "end"}, "comma": {",": "item", "]": "end"}}
    state, text, at, line = "start", "", 0, 1
    while True:
        if len(text) - at <= MAX_CHARACTERS and (more := file.read(2 * MAX_CHARACTERS)):
            text, at = text[at:] + more, 0
        if at == len(text):
            break
        if space := re.compile(r"\s+").match(text, at):
            end = space.end()
        elif text[at] in grammar.get(state, {}):
            state, end = grammar[state][text[at]], at + 1
        elif state == "comma":
            raise RowError(line, "a comma or ] is missing before this; mend the JSON")
        elif state == "end":
            raise RowError(line, "there is more after the array; if each line is a record, name the file .jsonl")
        else:
            row, end = _json_value(line, text, at)
            state = "comma" if state == "item" else "objects"
            yield line, row
        line, at = line + text.count("\n", at, end), end
    if state in ("item", "comma"):
        raise RowError(line, "the array has no closing ]; replace the file with a whole copy")


def _json_value(line: int, text: str, at: int) -> tuple[Any, int]:
    try:
        value, end = json.JSONDecoder(parse_int=float).raw_decode(text, at)  # int() refuses very long numbers
    except RecursionError:
        raise RowError(line, TOO_DEEP) from None
    except json.JSONDecodeError as error:
        _check_text(line, text[at:] if error.msg.startswith("Unterminated") else text[at : error.pos + 2])
        line += text.count("\n", at, error.pos)
        raise RowError(line, f"not valid JSON ({error.msg.removesuffix(' at')}); mend or remove the record") from error
    _check_text(line, text[at:end])
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := list(chain.from_iterable(nested))):
            return value, end
    if any(isinstance(item, dict | list) for item in level):
        raise RowError(line, TOO_DEEP)
    return value, end


def _csv(file: IO[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = _lines(file)
    head = list(islice(lines, MAX_HEADER_LINE))
    if not head:
        return
    skipped, delimiter = _find_header(head)
    line, size = skipped + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for text in chain(head[skipped:], lines):
            if (size := size + len(text)) > MAX_CHARACTERS + 1:
                raise RowError(line, f"{TOO_LONG}, or close its quote")
            yield text

    # Spaces after a delimiter are layout only if the header has them too: a response may well begin with one.
    reader = csv.reader(measured(), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in head[skipped])
    names: list[str] = []
    try:
        for cells in reader:
            filled = max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)
            as_names = [field_name(cell) for cell in cells[:filled]]
            if not names:
                names = as_names
                if twice := [name for name in FIELDS if names.count(name) > 1]:
                    raise RowError(line, f"two columns are named '{twice[0]}'; rename one")
            elif filled > len(names):
                raise RowError(line, f"{filled} cells under {len(names)} columns; quote text that holds {delimiter!r}")
            elif filled and (as_names != names or len(names) == 1):  # tables joined end to end repeat their header
                row = dict(zip(names, cells))
                if delimiter == ";" and "rating" in row:  # spreadsheets use semicolons where the comma is decimal
                    row["rating"] = row["rating"].replace(",", ".")
                yield line, row
            line, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise RowError(line, f'a quote is out of place ({error}); quote the whole cell, with "" for each "') from error


def _find_header(head: list[str]) -> tuple[int, str]:
    """How many title and empty lines come before the first that names a field, and that line's delimiter."""
    for index, text in enumerate(head):
        for delimiter in sorted(",;\t", key=text.count, reverse=True):
            cells = [field_name(cell.strip().strip('"')) for cell in text.split(delimiter)]
            if set(cells) & set(FIELDS):
                # One column has no delimiter, so commas in its text are text. U+001F stands for none.
                return index, delimiter if len(cells) > 1 else "\x1f"
    raise RowError(1, f"no header in the first {MAX_HEADER_LINE} lines; name the columns from {', '.join(FIELDS)}")


def _parquet(path: Path) -> Rows:
    parquet, arrow = (require(module, f"Reading {path}") for module in ("pyarrow.parquet", "pyarrow"))
    try:
        with parquet.ParquetFile(path) as file:
            # With no known column, all are read so that the error can list them.
            columns = [name for name in file.schema_arrow.names if field_name(name) in FIELDS] or None
            batches = file.iter_batches(batch_size=64, columns=columns)
            yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is not a readable Parquet file ({cause}); replace it with a whole copy") from error
