"""A corpus's text to subword tokens, as a stream that keeps every core busy."""

import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

import numpy as np

from palm_flash.data.corpus.text import PIECE_BYTES, Text, id_type
from palm_flash.data.terminal import progress
from palm_flash.data.tokenizer import SubwordTokenizer

PIECES_AT_ONCE = max(16, 2 * (os.cpu_count() or 1))
BATCHES_AHEAD = 3
PASSAGE = 2048  # characters. On many cores, `tokenizers` is faster on texts of this length than on whole pieces
JOINT = re.compile(r"(?<=\w)(?= \w)")


def encode(text: Text, tokenizer: SubwordTokenizer) -> Iterator[bytes]:
    """The tokens of the three splits, then their four bounds as uint64."""
    dtype, bounds, encode_batch = id_type(tokenizer), [0], tokenizer.backend.encode_batch_fast
    # Threads only call the library, which frees the interpreter. This one packs, so the cores never wait for that.
    with ThreadPoolExecutor(BATCHES_AHEAD) as pool, progress(f"tokenizing {text.name}", text.layout.cuts[-1]) as bar:
        for split in range(3):
            batches, count = _batches(text, split, tokenizer), 0
            waiting: deque[tuple[list[bool], Future]] = deque()
            while (batch := next(batches, None)) or waiting:
                if batch:
                    texts, ends = map(list, zip(*batch))
                    waiting.append((ends, pool.submit(encode_batch, texts, add_special_tokens=False)))
                    bar.update(sum(map(len, texts)))
                if len(waiting) > BATCHES_AHEAD or not batch:
                    (ends, encoded), ids = waiting.popleft(), []
                    for encoding, is_last in zip(encoded.result(), ends):
                        ids += encoding.ids
                        ids += [tokenizer.eos_token, *tokenizer.start] * is_last
                    count += len(ids)
                    yield np.fromiter(ids, dtype, len(ids)).tobytes()
            bounds.append(bounds[-1] + count)
    yield np.array(bounds, "<u8").tobytes()


def _batches(text: Text, split: int, tokenizer: SubwordTokenizer) -> Iterator[list[tuple[str, bool]]]:
    """Texts to encode, each with whether a document ends after it."""
    pieces = text.pieces(split, PIECE_BYTES)
    # Llama 2's tokenizer puts a space before every text. One plain text keeps those, as in format version 1.
    if text.form == "documents" and "  " in tokenizer.decode(tokenizer.encode("a") + tokenizer.encode(" a")):
        pieces = _without_joining_spaces(pieces)
    may_cut = _keeps_words_apart(tokenizer, " ".join(["one of the", *next(text.pieces(split), [])]))
    while group := list(islice(pieces, PIECES_AT_ONCE)):
        batch = []
        for piece in group:
            for number, string in enumerate(piece, 1):
                start = 0
                while may_cut and (joint := JOINT.search(string, start + PASSAGE)):
                    batch.append((string[start : joint.start()], False))
                    start = joint.start()
                batch.append((string[start:], number < len(piece)))
        yield batch


def _keeps_words_apart(tokenizer: SubwordTokenizer, sample: str) -> bool:
    """Whether cutting before a space between words leaves the tokens as they are."""
    return list(chain.from_iterable(tokenizer.encode_batch(JOINT.split(sample)))) == tokenizer.encode(sample)


def _without_joining_spaces(pieces: Iterator[list[str]]) -> Iterator[list[str]]:
    """Leave out the space at which a long document was cut into pieces."""
    within = False
    for piece in pieces:
        yield [piece[0].removeprefix(" "), *piece[1:]] if within else piece
        within = bool(piece[-1])
