"""The tokenizer command."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from palm_flash.cli.flags import parse
from palm_flash.data import bpe
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.files import short_name
from palm_flash.data.order import Mix
from palm_flash.layers.config import check_range


@dataclass(frozen=True, kw_only=True)
class TrainTokenizer:
    """Train a byte-level BPE on the training split of a corpus."""

    data: str | tuple[str, ...]
    """Files, folders, globs or URLs, as pretrain takes them. The validation and test splits are left out."""
    out: str
    """The folder to write, which pretrain takes as --tokenizer."""
    mix: tuple[float, ...] = ()
    """One weight per --data source. Give the same --mix as to pretrain, so that both hold out the same text."""
    vocab_size: int = 8192
    """Size of the vocabulary, including the 256 bytes and the end token."""
    max_bytes: int = bpe.MAX_BYTES
    """Train on at most about this many bytes, sampled evenly. This limits the memory that counting words takes."""
    reading: Reading = Reading()  # noqa: RUF009 - it is frozen

    def __post_init__(self) -> None:
        check_range(self, "vocab_size", bpe.MIN_VOCABULARY, bpe.MAX_VOCABULARY + 1, whole=True)
        check_range(self, "max_bytes", 1, whole=True)
        if self.mix:
            Mix(self.data, self.mix)
        if not self.out:
            raise ValueError("--out is empty; name a folder")


def run_tokenizer(args: list[str]) -> None:
    flags = parse(TrainTokenizer, args, "tokenizer")
    bpe.check_free(out := Path(flags.out).expanduser())
    texts = bpe.open_texts(flags.data, flags.mix, flags.reading)
    tokenizer = bpe.bpe_of(texts, flags.vocab_size, flags.max_bytes)
    bpe.save_bpe(tokenizer, out)
    held_out = [string for text, _ in texts for piece in islice(text.pieces(1), 32) for string in piece]
    tokens = sum(map(len, tokenizer.encode_batch_fast(held_out)))
    ratio = sum(len(string.encode()) for string in held_out) / tokens if tokens else None
    name, made = short_name(flags.data), tokenizer.get_vocab_size()
    print(json.dumps({"out": flags.out, "data": name, "vocab_size": made, "valid_bytes_per_token": ratio}))
