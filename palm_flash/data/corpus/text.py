"""A corpus before it is tokenized: one local file, the bounds of its splits, and its text a piece at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from palm_flash.data.cache import CHUNK_BYTES
from palm_flash.data.corpus.documents import END, Form, Reading, prepare
from palm_flash.data.corpus.splits import Layout, character_start, even_cuts, layout
from palm_flash.data.files import File
from palm_flash.data.tables import TABLES
from palm_flash.data.terminal import warn
from palm_flash.data.tokenizer import END_TOKENS, ByteTokenizer, Tokenizer

PIECE_BYTES = 1 << 15  # a tokenizer takes the text in pieces of about this size


@dataclass(frozen=True)
class Text:
    """A corpus as one local file, before it is tokenized."""

    name: str
    path: Path
    form: Form
    layout: Layout
    file: File  # `path` as it was when it was measured
    unvalidated: tuple[str, ...]  # the arguments of which the validation split holds nothing

    def pieces(self, split: int, size: int = PIECE_BYTES) -> Iterator[list[str]]:
        """A split's text, a piece at a time. Within a piece, a document ends after each string but the last."""
        start, stop = self.layout.cuts[split : split + 2]
        with self.path.open("rb") as file:
            while start < stop:
                file.seek(start)
                piece = file.read(min(size, stop - start))
                if self.form == "documents" and END in piece:
                    piece = piece[: piece.rindex(END) + 1]
                elif len(piece) == size:
                    # Cut before a space between words, where tokenizers split anyway.
                    words = re.match(rb".*\S(?= \S)", piece, re.DOTALL)
                    piece = piece[: words.end() if words else character_start(piece, len(piece) - 1)]
                if not piece:
                    raise ValueError(f"{self.name} shrank while it was being read; run again once it is written")
                try:
                    yield [text.decode() for text in (piece.split(END) if self.form == "documents" else [piece])]
                except UnicodeDecodeError as error:
                    at = start + error.start
                    file.seek(0)
                    line = 1 + sum(file.read(min(CHUNK_BYTES, at - i)).count(b"\n") for i in range(0, at, CHUNK_BYTES))
                    raise ValueError(
                        f"{self.name} is not UTF-8 at byte {at:,} (line {line:,}); convert it to UTF-8, or use the "
                        "bytes tokenizer"
                    ) from error
                start += len(piece)


def open_text(
    name: str, files: list[File], reading: Reading, tokenizer: Tokenizer | None, held_out: bool = True
) -> Text:
    """Unpack and split a corpus. `tokenizer` is None for one that is yet to be trained."""
    subwords = not isinstance(tokenizer, ByteTokenizer)
    path, found, form = prepare(files, reading, subwords)
    file, dtype = File.local(path), np.dtype("u1")
    if (size := path.stat().st_size) == 0:
        raise ValueError(f"the corpus {name} is empty; give a file or folder that holds text")
    if form != "tokens" and not (reading.raw or reading.separator):
        _hint(name, path, form == "plain" and all(part.suffix not in TABLES for part in files))
    if form == "tokens":
        if tokenizer is None:
            raise ValueError(f"{name} holds token ids; give the text that they were made from")
        for part in files:
            _check_ids(part, dtype := id_type(tokenizer))
        if size % dtype.itemsize:
            raise ValueError(f"{name} is not a whole number of {dtype.name} ids; make it again, or add --raw for text")
        splits = layout(name, path, dtype, tokenizer, held_out)
    elif form == "documents":
        splits = layout(name, path, dtype, ByteTokenizer(), held_out)
    else:
        cuts = even_cuts(size, held_out)
        if subwords:
            cuts = [character_start(np.memmap(path, dtype, mode="r"), cut) for cut in cuts]
        splits = Layout(cuts, [stop - start for start, stop in pairwise(cuts)], [0, 0, 0])
    low, high = (cut * dtype.itemsize for cut in splits.cuts[1:3])
    spans = zip(files, pairwise([*found.starts, size]))
    held = {part.given for part, (start, stop) in spans if start < high and stop > low}
    unvalidated = dict.fromkeys(part.given for part in files if held and held_out and part.given not in held)
    return Text(name, path, form, splits, file, tuple(unvalidated))


def id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def _check_ids(file: File, dtype: np.dtype) -> None:
    """Ids that are wider than `dtype` read as valid ones, with a 0 after each."""
    head = file.head()
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if len(ids) >= 8 and ids.any() and not ids[1::2].any():
        raise ValueError(f"{file.name} holds ids wider than this tokenizer's {dtype.name}; save them as {dtype.name}")


def _hint(name: str, path: Path, is_named_as_text: bool) -> None:
    """Point out a text whose start shows that it is not being read as what it is."""
    with path.open("rb") as file:
        head = file.read(4 * CHUNK_BYTES)
    # The other end texts, such as </s>, are common in markup and code.
    markers = [text for text in END_TOKENS if text.encode() in head and text.startswith("<|")]
    markers += [text for text in END_TOKENS if re.search(re.escape(text.encode()) + rb"\r?\n", head)]
    if markers:
        warn(f"{name} holds {markers[0]}, which is read as text; --separator '{markers[0]}' makes it the end token")
    elif is_named_as_text and re.match(rb'\{[^\n]*"text": ?"[^\n]*\}\r?\n\{', head):
        warn(f"{name} looks like JSON lines, and is read as plain text; name it .jsonl, or add --raw")
