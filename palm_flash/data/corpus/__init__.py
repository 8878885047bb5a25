"""A pretraining corpus: its text split 90/5/5 by bytes as enwik8 is, with its tokens memory-mapped."""

import hashlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from palm_flash.data.cache import SMALL_BYTES, cached, sha256
from palm_flash.data.corpus import enwik8
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.corpus.encoding import encode
from palm_flash.data.corpus.sources import builtin_file
from palm_flash.data.corpus.text import id_type, open_text
from palm_flash.data.files import File, Source, arguments, find_files, short_name, unchanged
from palm_flash.data.terminal import warn
from palm_flash.data.tokenizer import SubwordTokenizer, Tokenizer


@dataclass(frozen=True, eq=False)
class Split:
    tokens: np.ndarray  # 1-D and read-only: uint8, uint16 or uint32
    num_bytes: int  # of raw text, so that bits per byte compare across tokenizers. An end token adds none
    documents: int = 0  # that end in it, each with an end token


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    sha256: str  # of the raw text, however it was packed or tokenized
    train: Split
    valid: Split
    test: Split
    whole: Split
    unvalidated: tuple[str, ...] = ()  # of several arguments, those of which `valid` holds nothing


def load_corpus(
    source: Source | None, tokenizer: Tokenizer, reading: Reading | None = None, valid: Source | None = None
) -> Corpus:
    """Load "enwik8", or files, folders, globs and URLs. `None` takes what is at hand, without the network.

    Given `valid`, all of `source` trains, all of `valid` validates, and the test split is empty.
    """
    reading, (name, files) = reading or Reading(), locate(source)
    if valid is None:
        corpus = read_corpus(name, files, tokenizer, reading)
        if corpus.unvalidated:
            warn(
                f"the validation split holds nothing of {short_name(corpus.unvalidated)}, since the arguments are "
                "joined before they are split; add --mix to split each source separately"
            )
        return corpus
    valid_name, valid_files = locate(valid)
    other = read_corpus(valid_name, valid_files, tokenizer, reading, held_out=False)
    corpus = read_corpus(name, files, tokenizer, reading, held_out=False)
    if other.sha256 == corpus.sha256 or {file.stamp for file in files} & {file.stamp for file in valid_files}:
        warn(f"--valid {other.name} is also training data, so its score will say nothing of new text")
    digest = hashlib.sha256(f"{corpus.sha256} {other.sha256}".encode()).hexdigest()
    return replace(corpus, sha256=digest, valid=other.whole)


def load_corpora(
    data: Source, tokenizer: Tokenizer, reading: Reading | None = None, valid: Source | None = None
) -> list[Corpus]:
    """For `--mix`: a corpus for each argument, split by itself. Given `valid`, they all share that."""
    return [load_corpus(source, tokenizer, reading, valid) for source in arguments(data)]


def read_corpus(name: str, files: list[File], tokenizer: Tokenizer, reading: Reading, held_out: bool = True) -> Corpus:
    """The corpus in the files that `locate` gave. Without `held_out`, all of it is the training split."""
    text = open_text(name, files, reading, tokenizer, held_out)
    digest, (bounds, num_bytes, ends) = sha256(text.path), text.layout
    tokens = _map(text.path)
    if text.form == "tokens":
        tokens = tokens.view(id_type(tokenizer))
    elif isinstance(tokenizer, SubwordTokenizer):
        key = f"{digest} {tokenizer.fingerprint} {text.form} {bounds}"
        stored = _map(cached(key, ".tokens", unchanged(encode(text, tokenizer), [text.file])))
        tokens, bounds = stored[:-32].view(id_type(tokenizer)), stored[-32:].view("<u8").tolist()
    train, valid, test = (Split(tokens[bounds[i] : bounds[i + 1]], num_bytes[i], ends[i]) for i in range(3))
    return Corpus(name, digest, train, valid, test, Split(tokens, sum(num_bytes), sum(ends)), text.unvalidated)


def locate(source: Source | None) -> tuple[str, list[File]]:
    """The name of a corpus, and its files."""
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
        return name, [File.local(builtin_file())]
    if source in ("enwik8", ("enwik8",), ["enwik8"]):
        return "enwik8", [File.local(enwik8.fetch())]
    files = find_files(source)
    return short_name(source), files


def _map(path: Path) -> np.ndarray:
    # A small file is copied, so that editing it cannot disturb a run.
    if path.stat().st_size <= SMALL_BYTES:
        return np.frombuffer(path.read_bytes(), np.uint8)
    return np.memmap(path, np.uint8, mode="r")
