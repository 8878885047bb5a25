import errno
import gzip
import hashlib
import os
import random
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from palm_flash.data import cache, corpus
from palm_flash.data.corpus import encoding, load_corpus
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.tokenizer import ByteTokenizer, load_tokenizer

BYTES = ByteTokenizer()
TEXT = " ".join(random.Random(0).choices(["the", "quick", "fox.\n", "café", "🙂", "\0"], k=2000)).encode()


def write(name, content=TEXT):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("inner/text", content)
            archive.writestr("__MACOSX/inner/._text", "junk")
    else:
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def splits(loaded):
    return loaded.train, loaded.valid, loaded.test


@pytest.mark.parametrize("name", ["a.txt", "a.gz", "a.zip"])
def test_every_packing_gives_the_same_90_5_5_split_and_hash(name):
    text = TEXT[:1000]
    loaded = load_corpus(write(name, text), BYTES)
    assert (loaded.name, loaded.sha256) == (name, hashlib.sha256(text).hexdigest())
    assert [split.tokens.tobytes() for split in splits(loaded)] == [text[:900], text[900:950], text[950:]]
    assert [split.num_bytes for split in (*splits(loaded), loaded.whole)] == [900, 50, 50, 1000]


def test_a_folder_is_its_visible_files_in_order_and_edits_are_noticed():
    for name, content in {"b/c.gz": b"two", "a.txt": b"one", "b/empty": b"", "d.zip": b"3", ".git/x": b"no"}.items():
        write(f"books/{name}", content)
    assert load_corpus("books", BYTES).whole.tokens.tobytes() == b"one\xfftwo\xff3\xff"
    assert load_corpus("books", BYTES, Reading(raw=True)).whole.tokens.tobytes() == b"one\ntwo\n3"
    write("books/a.txt", b"first")
    assert load_corpus("books", BYTES).whole.tokens.tobytes() == b"first\xfftwo\xff3\xff"


def test_a_large_file_is_mapped_and_hashed_again_only_after_a_change(monkeypatch):
    monkeypatch.setattr(cache, "SMALL_BYTES", 100)
    monkeypatch.setattr(corpus, "SMALL_BYTES", 100)
    path = write("a.txt")
    first, before = load_corpus(path, BYTES), path.stat()
    assert isinstance(first.train.tokens, np.memmap)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "progress", lambda *_: pytest.fail("hashed twice"))
        assert load_corpus(path, BYTES).sha256 == first.sha256
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write(path, TEXT.upper()), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_corpus(path, BYTES).sha256 == hashlib.sha256(TEXT.upper()).hexdigest()


@pytest.mark.parametrize("text", [TEXT, "🙂語".encode() * 301], ids=["words", "no spaces"])
def test_subword_splits_cover_the_same_text_as_bytes(text, tokenizer_file, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 64)
    monkeypatch.setattr(encoding, "PASSAGE", 9)
    tokenizer = load_tokenizer(tokenizer_file())
    loaded, plain = load_corpus(write("a.txt", text), tokenizer), load_corpus("a.txt", BYTES)
    assert loaded.sha256 == plain.sha256 and loaded.whole.tokens.dtype == np.uint16
    assert tokenizer.decode(loaded.whole.tokens).encode() == text
    for split, as_bytes in zip(splits(loaded), splits(plain)):
        decoded = tokenizer.decode(split.tokens)
        assert len(decoded.encode()) == split.num_bytes and abs(split.num_bytes - as_bytes.num_bytes) <= 3
        assert split.tokens.tolist() == tokenizer.encode(decoded)


def test_a_token_that_spans_two_words_is_never_cut(tokenizer_file, monkeypatch):
    monkeypatch.setattr(encoding, "PASSAGE", 9)
    tokenizer = load_tokenizer(tokenizer_file())
    tokenizer.backend.add_tokens(["the quick"])
    train = load_corpus(write("a.txt"), tokenizer).train
    assert train.tokens.tolist() == tokenizer.encode(TEXT[: train.num_bytes].decode())


def test_each_tokenizer_tokenizes_once_and_large_ids_fit(tokenizer_file):
    small, large = load_tokenizer(tokenizer_file()), load_tokenizer(tokenizer_file(extra=66_000))
    path = write("a.txt", b"word65999 " * 20)
    first = load_corpus(path, small).whole.tokens.tolist()
    assert load_corpus(path, large).whole.tokens[0] == large.vocab_size - 2 > 65_535
    small.backend = None  # it cannot encode again
    assert load_corpus(path, small).whole.tokens.tolist() == first


def test_bytes_take_any_file_but_subwords_need_utf8(tokenizer_file):
    path = write("latin.txt", b"the caf\xe9 " * 20)
    assert load_corpus(path, BYTES).whole.num_bytes == 180
    with pytest.raises(ValueError, match=r"latin\.txt is not UTF-8 at byte 7"):
        load_corpus(path, load_tokenizer(tokenizer_file()))


def test_writers_at_the_same_time_leave_one_whole_file():
    barrier = threading.Barrier(4, timeout=30)

    def chunks():
        yield TEXT
        barrier.wait()
        yield TEXT

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: cache.cached("key", ".text", chunks()).read_bytes(), range(4))) == {TEXT * 2}
    assert len(os.listdir("cache")) == 1


def test_a_full_disk_is_named_and_leaves_nothing_behind(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"No space left.*PALM_FLASH_CACHE"):
            load_corpus(write("a.gz"), BYTES)
    assert os.listdir("cache") == []
    assert load_corpus("a.gz", BYTES).whole.tokens.tobytes() == TEXT


def test_missing_empty_and_unreadable_sources_are_named():
    Path("nothing").mkdir()
    with pytest.raises(FileNotFoundError, match=r"no file or folder gone\.txt"):
        load_corpus("gone.txt", BYTES)
    for source in ["", "nothing", write("a.txt", b""), write("a.gz", b""), write("a.zip", b"")]:
        with pytest.raises(ValueError, match="is empty"):
            load_corpus(source, BYTES)
    with pytest.raises(ValueError, match=r"a\.tar\.gz is packed in a form that is not read"):
        load_corpus(write("a.tar.gz"), BYTES)


@pytest.mark.parametrize("name", ["a.gz", "a.zip"])
def test_a_damaged_archive_is_named_and_not_cached(name):
    whole = write(name).read_bytes()
    for damaged in [whole[:-9], whole[:200] + b"damage" + whole[206:], TEXT]:
        Path(name).write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            load_corpus(name, BYTES)
    assert not list(Path("cache").glob("*"))


def test_the_builtin_corpus_is_fixed_mixed_and_announced(capsys, monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("used the network"))
    loaded = load_corpus(None, BYTES)
    notice = capsys.readouterr()
    assert loaded.name in notice.err and "--data enwik8" in notice.err and not notice.out
    assert loaded.whole.num_bytes > 2_000_000
    train, valid = (np.bincount(split.tokens, minlength=256) / split.num_bytes for split in splits(loaded)[:2])
    assert np.abs(train - valid).sum() < 0.1
    monkeypatch.setenv("PALM_FLASH_CACHE", "another")
    assert load_corpus(None, BYTES).sha256 == loaded.sha256


@pytest.mark.parametrize(("terminal", "redraws"), [(True, 60), (False, 6)])
def test_a_minute_of_progress_does_not_flood_a_log_file(terminal, redraws, capsys, monkeypatch):
    second = 0
    monkeypatch.setattr("tqdm.std.time", lambda: second)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    with cache.progress("reading", 60) as bar:
        while second < 60:
            second += 1
            bar.update()
    assert capsys.readouterr().err.count("reading") == redraws
