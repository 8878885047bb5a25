"""Rows from a user's file (JSON Lines, JSON, CSV, TSV, Parquet or plain lines), each with the line it starts on."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from palm_flash.data import spreadsheets
from palm_flash.data.columns import FIELDS as FIELDS
from palm_flash.data.columns import KNOWN
from palm_flash.data.columns import field_name as field_name
from palm_flash.data.spreadsheets import RowError as RowError
from palm_flash.extras import require

MAX_CHARACTERS = 1_000_000  # in one record, as the file spells it
MAX_NESTING = 32

TOO_LONG = f"the record has more than {MAX_CHARACTERS:,} characters; shorten or split it"
TOO_DEEP = f"the record is nested more than {MAX_NESTING} deep; flatten it"

Rows = Iterator[tuple[int, Any]]
_DECODER = json.JSONDecoder(parse_int=lambda text: int(text) if len(text) < 300 else float(text))  # int() has a limit


def read_rows(path: Path, names: Collection[str] = KNOWN, released: bool = False) -> Rows:
    """(line, row) for each row that is not blank. A table's row is a dict; its cells stay text.

    A table's header is a line with one of `names`. `released` leaves out the checks that version 1 did not make.
    """

    def table(file: IO[str]) -> Rows:
        return spreadsheets.read_table(_lines(file), set(map(field_name, names)), MAX_CHARACTERS, released)

    name = path.name.lower()
    suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", name)).suffix
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": table, ".tsv": table}
    readers[".txt"] = _txt if released else _prompts
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"there is no file {path}; give one file of records")
    if name.endswith(".parquet"):
        yield from _parquet(path)
        return
    if suffix not in readers:
        raise ValueError(f"{path} is not of a known type; save it as {', '.join(readers)} or .parquet")
    opener: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(Path(name).suffix, open)
    try:
        # Bytes that are not UTF-8 come through as surrogates, so that the error can name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from readers[suffix](file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}); replace it with a whole copy") from error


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


def _prompts(file: IO[str]) -> Rows:
    """A prompt a line, unless the first lines show another format under the wrong name."""
    rows = _txt(file)
    if head := list(islice(rows, spreadsheets.MAX_HEADER_LINE)):
        line, texts = head[0][0], [text for _, text in head]
        if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', " ".join(texts[:3])):
            raise RowError(line, "this is JSON, and a .txt is read as a prompt a line; name the file .jsonl or .json")
        if spreadsheets.is_table(texts, KNOWN):
            raise RowError(line, "this is a table, and a .txt is read as a prompt a line; name the file .csv or .tsv")
    return chain(head, rows)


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
        value, end = _DECODER.raw_decode(text, at)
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


def _parquet(path: Path) -> Rows:
    parquet, arrow = (require(module, f"Reading {path}") for module in ("pyarrow.parquet", "pyarrow"))
    try:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=64)
            yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is not a readable Parquet file ({cause}); replace it with a whole copy") from error
