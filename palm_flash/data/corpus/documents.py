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
from typing import Literal

from palm_flash.data.cache import CHUNK_BYTES
from palm_flash.data.corpus.sources import Joined, joined, stored
from palm_flash.data.files import BadData, File, parts
from palm_flash.data.tables import JSON_LINES, MAX_DOCUMENT, TABLES, field_name, head_columns, read_rows
from palm_flash.data.terminal import progress, warn

END = b"\xff"
HEAD_BYTES = 1 << 16  # of a file, which show whether it is text
CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])  # text has next to none of these

Form = Literal["plain", "documents", "tokens"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    text_column: str = "text"
    """The column that holds each document, in JSON lines, JSON, CSV or Parquet."""
    separator: str | None = None
    """Text that ends a document, such as '<|endoftext|>' or '\\f'. The end token takes its place."""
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


def prepare(files: list[File], reading: Reading, subwords: bool) -> tuple[Joined, Form]:
    """The local file, and what it holds. Only for `subwords` must text be UTF-8, and is a .bin taken as token ids."""
    if reading.raw:
        if tables := [file for file in files if file.suffix == ".parquet"]:
            raise ValueError(f"{tables[0].name} is Parquet, whose bytes are not text; leave out --raw")
        return joined(files), "plain"
    if subwords and (ids := [file for file in files if file.suffix == ".bin"]):
        if len(ids) < len(files) or reading.separator:
            raise ValueError(f"{ids[0].name} holds token ids; give .bin files alone, without text or --separator")
        return joined(files, between=b""), "tokens"
    if _is_one_text(files, reading):
        if reading.text_column != "text":
            warn("--text-column is for files of rows, so it does nothing to a plain text")
        for note in [note for part in parts(files) if (note := _check_is_text(part, reading))][:1]:
            warn(note)
        return joined(files), "plain"
    text = stored(files, f"{reading} {subwords}", partial(_documents, reading, subwords))
    for note in text.notes.values():
        warn(note)
    return text, "documents"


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


def _check_is_text(file: File, reading: Reading) -> str | None:
    """Refuse a binary file. Of one that is text but was hardly meant to be read so, return a warning."""
    with file.unpacked() as content:
        head = content.read(HEAD_BYTES)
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
        return None
    names = head_columns(file, [field_name(reading.text_column)])
    return (
        f"{file.name} has no column {reading.text_column!r}, so it is read as plain text, names and punctuation "
        f"included; give --text-column with one of {', '.join(names) or 'its columns'}, or add --raw"
    )


def _documents(reading: Reading, subwords: bool, files: Iterable[File], notes: dict[str, str]) -> Iterator[bytes]:
    """The stored form. `notes` gets the first warning of each kind."""
    separator = unescaped(reading.separator or "").encode()
    empty, has_tables, separated = 0, False, False
    with progress("reading documents") as bar:
        for part in parts(files):
            texts: Iterable[Iterable[bytes]]
            if _is_table(part, reading):
                texts, has_tables = ([text] for text in _column(part, reading.text_column)), True
            else:
                texts = [_chunks(part, subwords)]
                notes.setdefault("mixed", f"text files such as {part.name} are read too; a glob can leave them out")
                if note := _check_is_text(part, reading):
                    notes.setdefault("structured", note)
            for text in texts:
                is_open = wrote = False
                for chunk in _separated(text, separator) if separator else text:
                    if chunk is None:
                        separated = True
                        yield END * is_open
                        is_open = False
                    elif chunk:
                        yield chunk
                        bar.update(len(chunk))
                        is_open = wrote = True
                yield END * is_open
                empty += not wrote
    if not has_tables:
        notes.pop("mixed", None)
    if empty:
        notes["empty"] = f"empty documents skipped: {empty:,}"
    if separator and not separated:
        notes["separator"] = f"--separator {separator.decode()!r} is nowhere in the data; check its spelling"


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


def _chunks(file: File, check: bool) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    with file.unpacked() as content:
        first = content.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        for chunk in chain([first], iter(lambda: content.read(CHUNK_BYTES), b"")):
            yield chunk
            if check:
                line = _check_utf8(decoder, chunk, file, line)
        _check_utf8(decoder, b"", file, line)


def _check_utf8(decoder: codecs.IncrementalDecoder, chunk: bytes, file: File, line: int) -> int:
    """The line that follows `chunk`. An empty chunk ends the file."""
    try:
        decoder.decode(chunk, final=not chunk)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise BadData(f"{file.name}:{line}: the text is not UTF-8; convert it, or use the bytes tokenizer") from None
    return line + chunk.count(b"\n")


def _separated(chunks: Iterable[bytes], separator: bytes) -> Iterator[bytes | None]:
    """The text, with None in place of each separator and of the line breaks that follow it."""
    pattern = re.compile(rb"\r?\n".join(map(re.escape, separator.split(b"\n"))))
    held, fresh = b"", False
    for chunk in chain(chunks, [None]):
        pieces = pattern.split(held + (chunk or b""))
        if chunk is not None:  # the end may be the start of a separator
            pieces[-1], held = pieces[-1][: -2 * len(separator)], pieces[-1][-2 * len(separator) :]
        for index, piece in enumerate(pieces):
            if index:
                yield None
            piece = piece.lstrip(b"\r\n") if (fresh := fresh or index > 0) else piece
            fresh = fresh and not piece
            yield piece
