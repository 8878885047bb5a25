"""A corpus's files as one local file: a plain text, a run of documents, or token ids.

Documents are stored as UTF-8, each followed by byte 255, which UTF-8 never holds. That is the byte tokenizer's end
token, so the file is its tokens as it stands, and any other tokenizer can find the documents in it.
"""

import codecs
import re
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from palm_flash.data.cache import CHUNK_BYTES
from palm_flash.data.corpus.sources import Summary, joined, stored
from palm_flash.data.files import BadData, File, parts
from palm_flash.data.tables import JSON_LINES, MAX_DOCUMENT, TABLES, field_name, head_columns, read_rows
from palm_flash.data.terminal import warn

END = b"\xff"
CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])  # text has next to none of these

Form = Literal["plain", "documents", "tokens"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    text_column: str = "text"
    """The column that holds each document, in JSON lines, JSON, CSV or Parquet."""
    separator: str | None = None
    """Text that ends a document, such as '<|endoftext|>' or '\\f'. It is replaced by the tokenizer's end token."""
    raw: bool = False
    """Read the files' bytes as one text, with no documents and no end tokens."""

    def __post_init__(self) -> None:
        if self.separator == "":
            raise ValueError("--separator is empty; give the text that ends a document, or leave it out")
        if self.raw and (self.separator or self.text_column != "text"):
            raise ValueError("--raw reads one text, so it takes neither --separator nor --text-column")


def unescaped(flag: str) -> str:
    """With \\n, \\f, \\t, \\r and \\\\ as in Python, since a shell makes those characters hard to type."""
    return re.sub(r"\\[nftr\\]", lambda match: codecs.decode(match[0], "unicode_escape"), flag)


def prepare(files: list[File], reading: Reading, subwords: bool) -> tuple[Path, Summary, Form]:
    """The local file, and what it holds. Only for `subwords` must text be UTF-8, and is a .bin taken as token ids."""
    if reading.raw:
        if tables := [file for file in files if file.suffix == ".parquet"]:
            raise ValueError(f"{tables[0].name} is Parquet, whose bytes are not text; leave out --raw")
        return *joined(files), "plain"
    if subwords and (ids := [file for file in files if file.suffix == ".bin"]):
        if len(ids) < len(files) or reading.separator:
            raise ValueError(f"{ids[0].name} holds token ids; give .bin files alone, without text or --separator")
        return *joined(files, between=b""), "tokens"
    if _is_one_text(files, reading):
        if reading.text_column != "text":
            warn("--text-column is for files of rows, so it does nothing to a plain text")
        for note in [note for part in parts(files) if (note := _check_is_text(part, reading))][:1]:
            warn(note)
        return *joined(files), "plain"
    path, found = stored(files, f"{reading} {subwords}", partial(_documents, reading, subwords))
    if found.warning:
        warn(found.warning)
    if found.tables and found.text_file:
        warn(f"text files such as {found.text_file} are read too; a glob can leave them out")
    if found.empty:
        warn(f"empty documents skipped: {found.empty:,}")
    if reading.separator and not found.separators:
        warn(f"--separator {unescaped(reading.separator)!r} is nowhere in the data; check its spelling")
    return path, found, "documents"


def _is_one_text(files: list[File], reading: Reading) -> bool:
    """One file that is no table of documents, or only files in which no document can be found."""
    has_text = False
    for count, part in enumerate(parts(files), 1):
        has_text = has_text or part.suffix not in (*JSON_LINES, ".bin")
        if reading.separator or (has_text and count > 1) or _is_table(part, reading):
            return False
    return True


def _is_table(file: File, reading: Reading) -> bool:
    names = head_columns(file, [column := field_name(reading.text_column)])
    if column in names:
        return True
    if file.suffix == ".parquet" or (names and file.suffix in JSON_LINES and reading.text_column != "text"):
        raise ValueError(
            f"{file.name} has no column {reading.text_column!r}; give --text-column with one of {', '.join(names)}"
        )
    return False


def _check_is_text(file: File, reading: Reading) -> str:
    """Refuse a binary file. Of one that is text but was hardly meant to be read so, return a warning."""
    head = file.head()
    controls = 1 - len(head.translate(None, CONTROLS)) / len(head) if head else 0
    is_utf8 = not re.search("[\udc80-\udcff]", codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadData(f"{file.name} is UTF-16; save it as UTF-8, or add --raw to read its bytes as they are")
    ids = "if it holds token ids, give their --tokenizer"
    if controls > 0.2 or (not is_utf8 and (controls > 0.01 or b"\0" in head)):
        advice = ids if file.suffix == ".bin" else "remove it, or give it its suffix if it is compressed or Parquet"
        raise BadData(f"{file.name} is binary or UTF-16, and not UTF-8 text; {advice}, or add --raw to read its bytes")
    if file.suffix == ".bin":
        return f"{file.name} is read as bytes; {ids}, and if not, add --raw"
    if file.suffix not in TABLES:
        return ""
    names = head_columns(file, [field_name(reading.text_column)])
    return (
        f"{file.name} has no column {reading.text_column!r}, so it is read as plain text, names and punctuation "
        f"included; give --text-column with one of {', '.join(names) or 'its columns'}, or add --raw"
    )


def _documents(reading: Reading, subwords: bool, file: File, found: Summary) -> Iterator[bytes]:
    """One file in the stored form."""
    separator = unescaped(reading.separator or "").encode()
    if _is_table(file, reading):
        found.tables += 1
        for text in _column(file, reading.text_column):
            yield text + END if text and not separator else b"".join(_ended([text], separator, found))
    else:
        warning = _check_is_text(file, reading)
        found.text_file, found.warning = found.text_file or file.name, found.warning or warning
        yield from _ended(_chunks(file, subwords), separator, found)


def _column(file: File, name: str) -> Iterator[bytes]:
    column = field_name(name)
    for line, row in read_rows(file, [column], MAX_DOCUMENT, others=False):
        try:
            if not isinstance(row, dict):
                raise ValueError(f'found {reprlib.repr(row)} in place of an object such as {{"text": "..."}}')
            if (key := name if name in row else next((key for key in row if field_name(key) == column), None)) is None:
                raise ValueError(f"there is no {name!r}")
            if not isinstance(row[key], str):
                raise ValueError(f"{name!r} is {reprlib.repr(row[key])}, not text")
            yield row[key].encode()
        except ValueError as error:
            cause = "the text holds half of a surrogate pair" if isinstance(error, UnicodeError) else error
            raise BadData(f"{file.name}:{line}: {cause}; mend or remove the row") from None


def _chunks(file: File, must_be_utf8: bool) -> Iterator[bytes]:
    decoder, line, chunks = codecs.getincrementaldecoder("utf-8")(), 1, file.chunks(CHUNK_BYTES)
    try:
        for chunk in chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks):
            if must_be_utf8:
                decoder.decode(chunk)
                line += chunk.count(b"\n")
            yield chunk
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise BadData(f"{file.name}:{line}: the text is not UTF-8; convert it, or use the bytes tokenizer") from None


def _ended(chunks: Iterable[bytes], separator: bytes, found: Summary) -> Iterator[bytes]:
    """A text with END after each of its documents. A separator goes, and so do the line breaks that follow it."""
    pattern = re.compile(rb"\r?\n".join(map(re.escape, separator.split(b"\n"))))
    held, is_open, is_empty, is_first = b"", False, True, True
    for chunk in chain(chunks, [b""]):
        pieces = pattern.split(held + chunk) if separator else [chunk]
        if separator and chunk:  # its end may be the start of a separator
            pieces[-1], held = pieces[-1][: -2 * len(separator)], pieces[-1][-2 * len(separator) :]
        found.separators += len(pieces) - 1
        for index, piece in enumerate(pieces):
            if index:
                yield END * is_open
                is_open = is_first = False
            if piece := piece if is_open or is_first else piece.lstrip(b"\r\n"):
                yield piece
                is_open, is_empty = True, False
    yield END * is_open
    found.empty += is_empty
