"""The tokenizer command."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from palm_flash.cli.flags import parse
from palm_flash.data import bpe
from palm_flash.data.corpus import locate
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.corpus.text import Text, open_text
from palm_flash.data.files import arguments, short_name
from palm_flash.data.order import Mix
from palm_flash.data.terminal import progress, warn
from palm_flash.layers.config import MAX_SIZE, check_range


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
    max_bytes: int = 10**9
    """Train on at most about this many bytes, sampled evenly. This limits the memory that counting words takes."""
    reading: Reading = Reading()  # noqa: RUF009 - it is frozen

    def __post_init__(self) -> None:
        check_range(self, "vocab_size", bpe.MIN_VOCABULARY, MAX_SIZE + 1, whole=True)
        check_range(self, "max_bytes", 1, whole=True)
        if self.mix:
            Mix(self.data, self.mix)
        if not self.out:
            raise ValueError("--out is empty; name a folder")


def run_tokenizer(args: list[str]) -> None:
    flags = parse(TrainTokenizer, args, "tokenizer")
    bpe.check_free(out := Path(flags.out).expanduser())
    sources = zip(arguments(flags.data), Mix(flags.data, flags.mix).shares) if flags.mix else [(flags.data, 1.0)]
    texts = [(open_text(*locate(source), flags.reading, None), share) for source, share in sources]
    samples = (_sample(text, max(int(share * flags.max_bytes), 1)) for text, share in texts)
    tokenizer = bpe.train_bpe(chain.from_iterable(samples), flags.vocab_size)
    name = short_name(flags.data)
    if (made := tokenizer.get_vocab_size()) < flags.vocab_size:
        warn(f"{name} has only enough text for {made:,} tokens, not {flags.vocab_size:,}")
    bpe.save_bpe(tokenizer, out)
    held_out = [string for text, _ in texts for piece in islice(text.pieces(1), 32) for string in piece]
    tokens = sum(map(len, tokenizer.encode_batch_fast(held_out)))
    ratio = sum(len(string.encode()) for string in held_out) / tokens if tokens else None
    print(json.dumps({"out": flags.out, "data": name, "vocab_size": made, "valid_bytes_per_token": ratio}))


def _sample(text: Text, max_bytes: int) -> Iterator[str]:
    """The training split, or evenly spaced pieces of it."""
    size = text.layout.num_bytes[0]
    if (every := max(-(-size // max_bytes), 1)) > 1:
        warn(f"training on one piece in {every} of the {size:,} bytes of {text.name}; raise --max-bytes for more")
    with progress(f"counting words in {text.name}", size // every) as bar:
        for piece in islice(text.pieces(0), 0, None, every):
            yield from piece
            bar.update(sum(map(len, piece)))
