"""The one reader of rows, for every command: JSON lines, JSON, CSV, TSV, Parquet or plain lines, as a stream."""

import io
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from palm_flash.data.files import BadData, File, find_files, parts
from palm_flash.data.spreadsheets import RowError, field_name, read_table
from palm_flash.data.terminal import printable, warn
from palm_flash.extras import require

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (*JSON_LINES, ".json", ".csv", ".tsv", ".parquet")
FORMATS = (*TABLES, ".txt")

# Each field of a record, and the names that it is looked for under, in order. A table's header holds one of them.
NAMES = {
    "prompt": ("prompt",),
    "instruction": ("instruction", "question", "problem", "query"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "response": ("response", "completion", "output", "solution", "answer"),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
    "rating": ("rating",),
    "label": ("label", "kto_tag"),
}
KNOWN = tuple(name for names in NAMES.values() for name in names)

MAX_CHARACTERS = 1_000_000  # in a record's row, as the file spells it
MAX_DOCUMENT = 1 << 28  # in a corpus's row, which may hold a whole book
MAX_NESTING = 32
MAX_PACKING = 500  # how many times its stored size a Parquet column may unpack to. Text reaches about 5
WINDOW = 1 << 20  # characters of a .json file that are read at a time
HEAD_ROWS = 20

TOO_LONG = "the record has more than {:,} characters; shorten or split it"
PACKING_LIMIT = f"a column over {MAX_DOCUMENT >> 20} MiB may be packed {MAX_PACKING} to 1 at most"
TOO_DEEP = f"the record is nested more than {MAX_NESTING} deep; flatten it"

Rows = Iterator[tuple[int, Any]]
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]+")


def read_rows(
    path: File | Path, names: Collection[str] = KNOWN, limit: int = MAX_CHARACTERS, others: bool = True
) -> Rows:
    """(line, row) for each row that is not blank. A table's row is a dict of text, and a .txt has a text a line.

    `names` are the columns that the caller looks for, by which a table's header is found. Without `others`, the rest
    may be left unread. A row may have `limit` characters.
    """
    file = path if isinstance(path, File) else find_files(path)[0]
    if file.suffix not in FORMATS:
        raise BadData(f"{file.name} is not of a known type; save it as one of {', '.join(FORMATS)}")
    try:
        if file.suffix == ".parquet":
            yield from _parquet(file, None if others else names, limit)
            return
        with file.unpacked() as content:
            # Bytes that are not UTF-8 come through as surrogates, so that the error can name their line.
            text = io.TextIOWrapper(content, "utf-8", "surrogateescape")
            if file.suffix in (".csv", ".tsv"):
                yield from read_table(_lines(text, limit), names, limit)
            else:
                yield from {".txt": _txt, ".json": _json}.get(file.suffix, _json_lines)(text, limit)
    except RowError as error:
        raise RowError(error.line, f"{file.name}:{error.line}: {error}") from None


def row_files(files: Iterable[File]) -> Iterator[File]:
    """The files and their members. In a folder or a zip, one of another type, such as a README, is left out."""
    for file in parts(files):
        if file.suffix in FORMATS or Path(file.name).name == Path(file.given).name:
            yield file
        else:
            warn(f"{file.name} is not one of {', '.join(FORMATS)}, so it is left out")


def head_columns(file: File, names: Collection[str]) -> list[str]:
    """The names of the columns in the first rows, or none if the file is not a table."""
    if file.suffix == ".parquet":
        with _parquet_file(file) as table:
            return list(map(field_name, table.schema_arrow.names))
    found: list[str] = []
    try:
        for _, row in islice(read_rows(file, names, MAX_DOCUMENT), HEAD_ROWS if file.suffix in TABLES else 0):
            found += map(field_name, row) if isinstance(row, dict) else []
    except RowError as error:
        # A file that names a wanted column before its fault is meant as rows, so that fault is not passed over.
        lines = file.head().decode(errors="replace").split("\n")[: error.line]
        cells = [cell for line in lines for cell in re.split('[",;\t]', line)]
        if not found and (file.suffix in JSON_LINES or any(field_name(cell) in names for cell in cells)):
            raise
    return list(dict.fromkeys(found))


@contextmanager
def at(where: str) -> Iterator[None]:
    """Put the place of a row, as in a.csv:7, before an error about it."""
    try:
        yield
    except ValueError as error:
        raise BadData(printable(f"{where}: {error}")) from None


def _check_text(line: int, text: str, limit: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise RowError(line, "the text is not UTF-8; save the file as UTF-8 text") from None
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise RowError(line, "the text holds a NUL byte, as UTF-16 and binary files do; save the file as UTF-8 text")
    if len(text) - text.endswith("\n") > limit:
        raise RowError(line, TOO_LONG.format(limit))


def _lines(file: IO[str], limit: int) -> Iterator[str]:
    for line, text in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        _check_text(line, text, limit)
        yield text.removeprefix("\ufeff")  # files joined end to end keep their byte-order marks


def _txt(file: IO[str], limit: int) -> Rows:
    return ((line, text.removesuffix("\n")) for line, text in enumerate(_lines(file, limit), 1) if text.strip())


def _json_lines(file: IO[str], limit: int) -> Rows:
    for line, text in enumerate(map(str.strip, _lines(file, limit)), 1):
        if text in ("[", "{"):
            raise RowError(line, "this JSON spans several lines; name the file .json, or put one record on each line")
        if text:
            row, end = _json_value(line, text, 0)
            if end < len(text):
                raise RowError(line, "there is more after the JSON value; put one record on each line, with no comma")
            yield line, row


def _json(file: IO[str], limit: int) -> Rows:
    """An array, or objects one after another. A window slides over the file, and grows until it holds a whole row."""
    grammar = {"start": {"[": "item"}, "item": {"]": "end"}, "comma": {",": "item", "]": "end"}}
    state, text, at, line = "start", "", 0, 1
    while True:
        if at == len(text):
            text, at = file.read(WINDOW), 0
        if not text:
            break
        if space := _SPACE.match(text, at):
            end = space.end()
        elif text[at] in grammar.get(state, {}):
            state, end = grammar[state][text[at]], at + 1
        elif state == "comma":
            raise RowError(line, "a comma or ] is missing before this; mend the JSON")
        elif state == "end":
            raise RowError(line, "there is more after the array; if each line is a record, name the file .jsonl")
        else:
            try:
                row, end = _json_value(line, text, at)
            except RowError as error:
                cause = error.__cause__
                cut = isinstance(cause, json.JSONDecodeError) and ("Unterm" in cause.msg or cause.pos > len(text) - 16)
                _check_text(line, text[at:] if cut else text[at : getattr(cause, "pos", at) + 2], limit)
                if not (cut and (more := file.read(max(WINDOW, len(text) - at)))):
                    raise
                text, at = text[at:] + more, 0
                continue
            _check_text(line, text[at:end], limit)
            state = "comma" if state == "item" else "objects"
            yield line, row
        line, at = line + text.count("\n", at, end), end
    if state in ("item", "comma"):
        raise RowError(line, "the array has no closing ]; replace the file with a whole copy")


def _json_value(line: int, text: str, at: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, at)
    except RecursionError:
        raise RowError(line, TOO_DEEP) from None
    except json.JSONDecodeError as error:
        line += text.count("\n", at, error.pos)
        raise RowError(line, f"not valid JSON ({error.msg.removesuffix(' at')}); mend or remove the record") from error
    except ValueError:
        raise RowError(line, "a number has too many digits; write it in quotes") from None
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        level = [x for it in level for x in (it.values() if type(it) is dict else it) if type(x) in (dict, list)]
        if not level:
            return value, end
    raise RowError(line, TOO_DEEP)


def _parquet(file: File, names: Collection[str] | None, limit: int) -> Rows:
    with _parquet_file(file) as table:
        columns, line = [name for name in table.schema_arrow.names if not names or field_name(name) in names], 1
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            wanted = [chunk for chunk in chunks if not names or field_name(chunk.path_in_schema.split(".")[0]) in names]
            size = min((_batch_size(chunk, group.num_rows, line, limit) for chunk in wanted), default=1)
            room = max(MAX_PACKING * sum(chunk.total_compressed_size for chunk in wanted), MAX_DOCUMENT)
            for batch in table.iter_batches(size, [number], columns, use_threads=False):
                is_large = batch.get_total_buffer_size() > limit
                for row in batch.to_pylist():
                    if is_large and sum(len(cell) for cell in row.values() if isinstance(cell, str)) > limit:
                        raise RowError(line, TOO_LONG.format(limit))
                    yield line, row
                    line += 1
                if (room := room - batch.nbytes) < 0:  # its sizes count a text that many rows repeat only once
                    raise RowError(line - 1, f"the rows up to this one unpack to too much; {PACKING_LIMIT}")


def _batch_size(chunk: Any, rows: int, line: int, limit: int) -> int:
    """How many rows of a column to unpack at a time. A few bytes can stand for gigabytes, so its sizes come first."""
    size, items = chunk.total_uncompressed_size, chunk.num_values
    if chunk.physical_type == "BYTE_ARRAY" and items > size:  # a list may repeat one long text
        size *= items // max(rows, 1)
    size += 8 * (items - rows)
    is_dense = size > MAX_PACKING * chunk.total_compressed_size
    if size > limit * max(4 * rows, 32) or (is_dense and size > MAX_DOCUMENT):  # a character has up to 4 bytes
        raise RowError(
            line,
            f"from this row on, {chunk.path_in_schema!r} unpacks to about {size:,} bytes; a record may have {limit:,} "
            f"characters, and {PACKING_LIMIT}",
        )
    return 1 if is_dense and size > MAX_CHARACTERS else 64


@contextmanager
def _parquet_file(file: File) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", f"Reading {file.name}")
    with file.unpacked() as content, ExitStack() as stack:
        if file.compression:  # Parquet is read from its end
            packed, content = content, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, content)
        # With a buffer, a row group is read a piece at a time. Some writers put a whole file in one.
        yield parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
