"""Training a byte-level BPE (Sennrich et al. 2016) in GPT-2's form, which `transformers` and llama.cpp both know.

Every byte is a token and nothing is normalised, so any text comes back as it went in.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from palm_flash.data.cache import cached, sha256, write_whole
from palm_flash.data.corpus import locate
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.corpus.text import Text, open_text
from palm_flash.data.files import Source, arguments
from palm_flash.data.order import Mix
from palm_flash.data.terminal import progress, warn
from palm_flash.data.tokenizer import CONFIG_NAME, END_TOKENS, FILE_NAME, SubwordTokenizer
from palm_flash.extras import require
from palm_flash.waiting import waiting_for

MIN_VOCABULARY, MAX_VOCABULARY = 257, 2**24  # the least is the bytes and the end token
MAX_BYTES = 10**9  # of text to train on, which limits the memory that counting words takes
Shares = list[tuple[Text, float]]  # each source of a corpus, with its share of the text to train on


def size_asked(spec: str | None) -> int | None:
    """N, if `--tokenizer` is bpe:N, which asks for a new tokenizer of N tokens."""
    if not str(spec).startswith("bpe:"):
        return None
    size = str(spec).removeprefix("bpe:")
    if not (size.isdecimal() and MIN_VOCABULARY <= int(size) <= MAX_VOCABULARY):
        bounds = f"from {MIN_VOCABULARY} to {MAX_VOCABULARY:,}"
        raise ValueError(f"--tokenizer {spec} needs a vocabulary size {bounds}, as in bpe:8192")
    return int(size)


def open_texts(data: Source | None, mix: Sequence[float], reading: Reading, held_out: bool = True) -> Shares:
    """The corpus, split as pretraining will split it."""
    sources = zip(arguments(data), Mix(data, mix).shares) if data and mix else [(data, 1.0)]
    return [(open_text(*locate(source), reading, None, held_out), share) for source, share in sources]


def cached_bpe(texts: Shares, vocab_size: int) -> SubwordTokenizer:
    """The tokenizer that `bpe_of` trains, which later runs on the same text find in the cache."""

    def trained() -> Iterator[bytes]:
        yield bpe_of(texts, vocab_size).to_str().encode()

    key = [(sha256(text.path), text.form, text.layout.cuts, share) for text, share in texts]
    return SubwordTokenizer(cached(f"bpe {vocab_size} {key}", ".json", trained()))


@waiting_for("the tokenizer to be trained")
def bpe_of(texts: Shares, vocab_size: int, max_bytes: int = MAX_BYTES) -> Any:
    """A `tokenizers.Tokenizer` that has seen the training splits alone."""
    samples = (_sample(text, max(int(share * max_bytes), 1)) for text, share in texts)
    tokenizer = train_bpe(chain.from_iterable(samples), vocab_size)
    if (made := tokenizer.get_vocab_size()) < vocab_size:
        name = ", ".join(text.name for text, _ in texts)
        warn(f"{name} has only enough text for {made:,} tokens, not {vocab_size:,}")
    return tokenizer


def _sample(text: Text, max_bytes: int) -> Iterator[str]:
    """The training split, or evenly spaced pieces of it."""
    size = text.layout.num_bytes[0]
    if (every := max(-(-size // max_bytes), 1)) > 1:
        advice = "for more, raise --max-bytes of palm-flash tokenizer"
        warn(f"the tokenizer is trained on one piece in {every} of the {size:,} bytes of {text.name}; {advice}")
    with progress(f"counting words in {text.name}", size // every) as bar:
        for piece in islice(text.pieces(0), 0, None, every):
            yield from piece
            bar.update(sum(map(len, piece)))


def train_bpe(texts: Iterable[str], vocab_size: int) -> Any:
    """A `tokenizers.Tokenizer` of `vocab_size` tokens, or fewer if the texts run out of pairs. The end token is 0."""
    library = require("tokenizers", "Training a tokenizer")
    byte_level = library.pre_tokenizers.ByteLevel
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_TOKENS[0]],
        initial_alphabet=byte_level.alphabet(),
        show_progress=sys.stdout.isatty(),  # it also writes empty lines to standard output
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def check_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; give a folder as --out")
    for name in (FILE_NAME, CONFIG_NAME, "config.json"):
        if (folder / name).exists():
            raise FileExistsError(f"{folder} already holds a {name}; choose another --out")


def save_bpe(tokenizer: Any, folder: Path) -> None:
    """Write a folder that `load_tokenizer` and `transformers.AutoTokenizer` read."""
    check_free(folder)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_TOKENS[0],
        "clean_up_tokenization_spaces": False,
    }
    for name, text in ((FILE_NAME, tokenizer.to_str()), (CONFIG_NAME, json.dumps(config, indent=2))):
        write_whole(folder / name, [text.encode()], otherwise="choose another --out")
