"""A pretraining corpus: one long text, split 90/5/5 by bytes as enwik8 is, with its tokens memory-mapped."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from palm_flash.data import enwik8
from palm_flash.data.cache import SMALL_BYTES, cached, progress, sha256
from palm_flash.data.sources import builtin_file, plain_file
from palm_flash.data.tokenizer import SubwordTokenizer, Tokenizer

PIECE_BYTES = 1 << 15  # the tokenizer takes the text in pieces of about this size
PIECES_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Split:
    tokens: np.ndarray  # 1-D and read-only: uint8, uint16 or uint32
    num_bytes: int  # of raw text, so that bits per byte compare across tokenizers


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    sha256: str  # of the raw text, however it was packed or tokenized
    train: Split
    valid: Split
    test: Split
    whole: Split


def load_corpus(source: str | Path | None, tokenizer: Tokenizer) -> Corpus:
    """Load "enwik8", a file (plain, .gz or .zip) or a folder. `None` takes what is at hand, without the network."""
    name, path = _locate(source)
    size = path.stat().st_size
    if size == 0:
        raise ValueError(f"the corpus {source} is empty; give a file or folder that holds text")
    digest = sha256(path)
    tokens = _map(path)
    cuts = ends = [0, size * 90 // 100, size * 95 // 100, size]  # in bytes, and in tokens
    if isinstance(tokenizer, SubwordTokenizer):
        cuts = [_character_start(tokens, cut) for cut in cuts]
        dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
        chunks = _tokenize(name, path, cuts, tokenizer, dtype)
        stored = _map(cached(f"{digest} {tokenizer.fingerprint}", ".tokens", chunks))
        tokens, ends = stored[:-32].view(dtype), stored[-32:].view("<u8").tolist()
    train, valid, test = (Split(tokens[ends[i] : ends[i + 1]], cuts[i + 1] - cuts[i]) for i in range(3))
    return Corpus(name, digest, train, valid, test, whole=Split(tokens, size))


def _locate(source: str | Path | None) -> tuple[str, Path]:
    if source is None and (found := enwik8.find()):
        print(f"No --data given: using enwik8 from {found}.", file=sys.stderr)
        source = "enwik8"
    if source is None:
        name = f"built-in-python-{sys.version_info.major}.{sys.version_info.minor}"
        print(
            f"No --data given: using {name}, Python's own documentation and library. "
            "For enwik8, pass --data enwik8 (a 36 MB download).",
            file=sys.stderr,
        )
        return name, builtin_file()
    if source == "enwik8":
        return "enwik8", enwik8.fetch()
    if source == "":  # an unset shell variable; as a path it would mean the whole current folder
        raise ValueError("the name of the corpus is empty; give enwik8, a file or a folder")
    path = Path(source).expanduser()
    return path.absolute().name, plain_file(path)


def _map(path: Path) -> np.ndarray:
    # A small file is copied, so that editing it cannot disturb a run.
    if path.stat().st_size <= SMALL_BYTES:
        return np.frombuffer(path.read_bytes(), np.uint8)
    return np.memmap(path, np.uint8, mode="r")


def _character_start(text: np.ndarray | bytes, at: int) -> int:
    """Step back over UTF-8 continuation bytes, of which a character has three at most."""
    for _ in range(3):
        if 0 < at < len(text) and text[at] & 0xC0 == 0x80:
            at -= 1
    return at


def _tokenize(name: str, path: Path, cuts: list[int], tokenizer: SubwordTokenizer, dtype: np.dtype) -> Iterator[bytes]:
    """The tokens of the three splits, then their four bounds as uint64."""
    ends, count = [0], 0
    with path.open("rb") as file, progress(f"tokenizing {name}", cuts[-1]) as bar:
        for start, stop in pairwise(cuts):
            pieces = _pieces(name, file, start, stop)
            while batch := list(islice(pieces, PIECES_AT_ONCE)):
                for ids in tokenizer.encode_batch(batch):
                    count += len(ids)
                    yield np.array(ids, dtype).tobytes()
                bar.update(file.tell() - bar.n)
            ends.append(count)
    yield np.array(ends, "<u8").tobytes()


def _pieces(name: str, file: BinaryIO, start: int, stop: int) -> Iterator[str]:
    while start < stop:
        file.seek(start)
        piece = file.read(min(PIECE_BYTES, stop - start))
        if len(piece) == PIECE_BYTES:
            # Cut before a space between words, where tokenizers split anyway.
            words = re.match(rb".*\S(?= \S)", piece, re.DOTALL)
            piece = piece[: words.end() if words else _character_start(piece, len(piece) - 1)]
        if not piece:
            raise ValueError(f"{name} shrank while it was being tokenized; run again once it is written")
        try:
            yield piece.decode()
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{name} is not UTF-8 at byte {start + error.start:,}; convert it to UTF-8, or use the bytes tokenizer"
            ) from error
        start += len(piece)
