"""Where a corpus is cut: 90% to train, 5% to validate and 5% to test, between documents if a boundary is near."""

import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from palm_flash.data.cache import CHUNK_BYTES, SMALL_BYTES, cached, sha256
from palm_flash.data.files import File, unchanged
from palm_flash.data.terminal import progress
from palm_flash.data.tokenizer import Tokenizer

NEAR = 0.025  # of the corpus: a cut moves less than this, so that no split is left empty


class Layout(NamedTuple):
    cuts: list[int]  # the four bounds of the three splits, as places in the file
    num_bytes: list[int]  # of text in each split. An end token is none
    ends: list[int]  # end tokens in each split


def even_cuts(size: int, held_out: bool) -> list[int]:
    return [0, size * 90 // 100, size * 95 // 100, size] if held_out else [0, size, size, size]


def character_start(text: np.ndarray | bytes, at: int) -> int:
    """Step back over UTF-8 continuation bytes, of which a character has three at most."""
    for _ in range(3):
        if 0 < at < len(text) and text[at] & 0xC0 == 0x80:
            at -= 1
    return at


def layout(name: str, path: Path, dtype: np.dtype, tokenizer: Tokenizer, held_out: bool) -> Layout:
    """Of a file of `tokenizer`'s ids. The file is read in pieces, which unlike a map leaves none of it in memory."""

    def measure() -> Iterator[bytes]:
        size, lengths = path.stat().st_size // dtype.itemsize, np.array(tokenizer.byte_lengths())
        cuts = [_between_documents(path, dtype, tokenizer.eos_token, cut, size) for cut in even_cuts(size, held_out)]
        counts = np.zeros((3, len(lengths)), np.int64)
        with progress(f"counting {name}", path.stat().st_size) as bar:
            for count, (start, stop) in zip(counts, pairwise(cuts)):
                for at, ids in _read(path, dtype, start, stop):
                    if ids.max() >= len(lengths):
                        raise ValueError(
                            f"{name} holds the id {ids.max():,} at token {at + ids.argmax():,}, and the tokenizer has "
                            f"{len(lengths):,}; give the --tokenizer that made it, or add --raw if it is text"
                        )
                    count += np.bincount(ids, minlength=len(lengths))
                    bar.update(ids.nbytes)
        yield json.dumps([cuts, (counts @ lengths).tolist(), counts[:, tokenizer.eos_token].tolist()]).encode()

    if path.stat().st_size <= SMALL_BYTES:
        return Layout(*json.loads(next(measure())))
    chunks = unchanged(measure(), [File.local(path)])
    key = f"{sha256(path)} {tokenizer.fingerprint} {held_out}"
    return Layout(*json.loads(cached(key, ".layout", chunks).read_text()))


def _between_documents(path: Path, dtype: np.dtype, end: int, cut: int, size: int) -> int:
    if cut in (0, size):
        return cut
    reach = max(int(size * NEAR) - 1, 0)
    nearest = []
    for at, ids in _read(path, dtype, max(cut - reach - 1, 0), cut + reach):
        if len(starts := np.flatnonzero(ids == end) + at + 1):
            nearest.append(int(starts[np.abs(starts - cut).argmin()]))
    if nearest:
        return min(nearest, key=lambda start: abs(start - cut))
    return character_start(np.memmap(path, dtype, mode="r"), cut) if dtype.itemsize == 1 else cut


def _read(path: Path, dtype: np.dtype, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
    for at in range(start, stop, CHUNK_BYTES):
        yield at, np.fromfile(path, dtype, min(CHUNK_BYTES, stop - at), offset=at * dtype.itemsize)
