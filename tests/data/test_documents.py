import bz2
import gzip
import json
import lzma
import random
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from palm_flash.data.corpus import documents, encoding, load_corpus
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.tokenizer import ByteTokenizer, load_tokenizer

BYTES = ByteTokenizer()
WORDS = ["the", "quick", 'fox."\n', "café", "🙂", "{x}"]
DOCUMENTS = [" ".join(random.Random(n).choices(WORDS, k=5 + n % 30)) + "." for n in range(100)]
STORED = b"".join(text.encode() + b"\xff" for text in DOCUMENTS)
PACK = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
PACK[".zst"] = lambda data: pyarrow.compress(data, "zstd", asbytes=True)


def lines(texts=DOCUMENTS, column="text"):
    return "".join(json.dumps({"url": "u", column: text}) + "\n" for text in texts).encode()


def write(name, content=None):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"id": range(100), "text": content or DOCUMENTS}), path)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("inner/a.jsonl", lines())
    else:
        path.write_bytes(PACK.get(path.suffix, bytes)(lines() if content is None else content))
    return name


def read(source, **options):
    return load_corpus(source, BYTES, Reading(**options)).whole.tokens.tobytes()


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.parquet", "c4.json.gz", "a.JSONL.bz2", "a.ndjson.xz", "a.jsonl.zst", "a.zip"]
)
def test_every_published_form_gives_the_texts_with_end_tokens(name, capsys):
    assert read(write(name)) == STORED
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "source", ["d", "d/part-*.jsonl", "d/**", "d/part-[01].jsonl", ("d/part-0.jsonl", "d/part-1.jsonl")]
)
def test_shards_are_read_in_order(source):
    write("d/part-1.jsonl", lines(DOCUMENTS[40:])), write("d/part-0.jsonl", lines(DOCUMENTS[:40])), write("d/.old/a")
    assert read(source) == STORED


def test_json_lines_as_people_save_them():
    assert read(write("a.jsonl", b"\xef\xbb\xbf" + lines(column=" Text").replace(b"\n", b"\r\n\r\n"))) == STORED
    assert read(write("b.jsonl", lines(column="content")), text_column="content") == STORED
    assert read(write("c.jsonl", lines(["word " * 400_000]))) == b"word " * 400_000 + b"\xff"


@pytest.mark.parametrize("suffix", PACK)
def test_a_packed_text_is_one_text_unless_it_is_cut_short(suffix):
    path = Path(write("a.txt" + suffix))
    path.write_bytes(whole := path.read_bytes() * 2)  # as cat joins them
    assert read(path) == lines() * 2
    path.write_bytes(whole[:-20])
    with pytest.raises(ValueError, match="is damaged"):
        read(path)


@pytest.mark.parametrize(
    "line", [b"{oops", b'{"url": 1}', b'{"text": 5}', b"[1]", b'{"text": "\xe9"}', rb'{"text": "\ud800"}']
)
@pytest.mark.parametrize("number", [1, 3, 50])
def test_a_bad_line_stops_the_read_with_its_place(line, number):
    write("a.jsonl", lines(DOCUMENTS[: number - 1]) + line + b"\n" + lines())
    with pytest.raises(ValueError, match=rf"^a\.jsonl:{number}: "):
        read("a.jsonl")


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", b"id,Text\n1,caf\xe9"), ("a.tsv", b'text\n"open'), ("a.json", b'[{"text":\noops}]')]
)
def test_a_table_whose_first_row_is_bad_is_not_taken_for_plain_text(name, content):
    with pytest.raises(ValueError, match=f"^{name}:2: "):
        read(write(name, content))


def test_a_missing_column_and_a_bad_row_or_encoding_are_named(tokenizer_file):
    with pytest.raises(ValueError, match=r"no column 'body'.*id, text"):
        read(write("a.parquet"), text_column="body")
    with pytest.raises(ValueError, match=r"b\.parquet:100: 'text' is None"):
        read(write("b.parquet", [*DOCUMENTS[1:], None]))
    write("d/a.txt", b"fine"), write("d/b.txt", b"one\ncaf\xe9 two")
    assert read("d") == b"fine\xffone\ncaf\xe9 two\xff"
    with pytest.raises(ValueError, match=r"b\.txt:2: the text is not UTF-8"):
        load_corpus("d", load_tokenizer(tokenizer_file()))


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        ("a.jsonl", lines(column="body"), "--text-column with one of url, body"),
        ("a.bin", b"abcd", "--tokenizer"),
        ("a.txt", b"one\n<|endoftext|>\ntwo", "--separator '<|endoftext|>'"),
        ("b.txt", lines(), "name it .jsonl"),
        ("a.csv", b"id,kind\n1,text\n2,other", "has no column 'text'"),
        ("b.csv", b"id,kind,body\na7,text,Hello\nb8,image,Bye", "has no column 'text'"),
    ],
    ids=["no column", "bin", "end text", "misnamed", "csv", "csv of words"],
)
def test_what_is_read_as_released_warns_unless_raw(name, content, hint, capsys):
    assert read(write(name, content)) == content and hint in capsys.readouterr().err
    assert read(name, raw=True) == content and capsys.readouterr().err == ""


def test_skipped_and_stray_texts_are_reported_at_every_start(capsys):
    write("d/a.jsonl", lines(["one", "", ""])), write("d/notes.md", b"two")
    for _ in range(2):
        assert read("d", separator="@") == b"one\xfftwo\xff"
        said = capsys.readouterr().err
        assert "skipped: 2" in said and "notes.md" in said and "'@' is nowhere" in said


@pytest.mark.parametrize("chunk", [4, 5, 7, 1000])
@pytest.mark.parametrize(
    ("separator", "content", "stored"),
    [
        (r"\f", b"one\n\f\ntwo\n\f\n", b"one\n\xfftwo\n\xff"),
        ("<|endoftext|>", b"<|endoftext|>one<|endoftext|>\r\n<|endoftext|>two <|", b"one\xfftwo <|\xff"),
        (r"\n\n", b"one\r\nline\r\n\r\n\r\ntwo", b"one\r\nline\xfftwo\xff"),
    ],
)
def test_a_separator_becomes_the_end_token(separator, content, stored, chunk, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_BYTES", chunk)
    assert read(write("a.txt", content), separator=separator) == stored


@pytest.mark.parametrize("subwords", [False, True])
def test_splits_fall_between_documents_and_end_tokens_count_no_bytes(subwords, tokenizer_file, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 64)
    monkeypatch.setattr(encoding, "PASSAGE", 9)
    tokenizer = load_tokenizer(tokenizer_file()) if subwords else BYTES
    loaded, first = load_corpus(write("a.jsonl"), tokenizer), 0
    for split, share in ((loaded.train, 0.9), (loaded.valid, 0.05), (loaded.test, 0.05)):
        texts, first = DOCUMENTS[first : first + split.documents], first + split.documents
        assert split.tokens.tolist() == [t for text in texts for t in (*tokenizer.encode(text), tokenizer.eos_token)]
        assert split.num_bytes == len("".join(texts).encode())
        assert split.num_bytes / loaded.whole.num_bytes == pytest.approx(share, abs=0.02)
    assert first == 100


def test_a_tokenizer_that_starts_texts_with_a_space_adds_none_inside_a_document(tokenizer_file, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_BYTES", 64)
    monkeypatch.setattr(encoding, "PASSAGE", 9)
    path, prepend = tokenizer_file("llama"), {"type": "Prepend", "prepend": "▁"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"normalizer": prepend}))
    tokenizer, texts = load_tokenizer(path), [" the fox" * 30, "a dog " * 30, " the end"]
    loaded = load_corpus(write("a.jsonl", lines(texts)), tokenizer, valid=write("v.jsonl", lines(["new"])))
    assert loaded.train.tokens.tolist() == [t for text in texts for t in (*tokenizer.encode(text), tokenizer.eos_token)]


def test_a_model_that_expects_a_start_token_gets_one_between_documents(tokenizer_file):
    tokenizer, name = load_tokenizer(tokenizer_file()), write("a.jsonl", lines(["the"] * 40))
    tokenizer.start = [7]
    assert load_corpus(name, tokenizer).whole.tokens.tolist() == [*tokenizer.encode("the"), tokenizer.eos_token, 7] * 40


def test_a_zstd_window_past_the_limit_is_not_called_damage():
    frame = b"(\xb5/\xfd\x00" + bytes([20 << 3]) + b"\x09\x00\x00a"  # one raw byte, in a window of 1 GiB
    Path("a.zst").write_bytes(frame)
    with pytest.raises(ValueError, match="--long=31"):
        read("a.zst")


def test_a_few_long_documents_are_cut_between_characters(tokenizer_file):
    tokenizer = load_tokenizer(tokenizer_file())
    loaded = load_corpus(write("a.jsonl", lines(["語" * 333] * 2)), tokenizer)
    assert [len(tokenizer.decode(split.tokens)) for split in (loaded.train, loaded.valid, loaded.test)] == [599, 34, 33]


def test_valid_leaves_all_the_data_to_train_and_warns_if_they_meet(capsys):
    loaded = load_corpus(write("d/a.jsonl"), BYTES, valid=write("v.jsonl", lines(["new"])))
    assert (loaded.train.tokens.tobytes(), loaded.valid.tokens.tobytes()) == (STORED, b"new\xff")
    assert len(loaded.test.tokens) == 0 and capsys.readouterr().err == ""
    assert load_corpus("d", BYTES, valid=write("v.jsonl", lines(["other"]))).sha256 != loaded.sha256
    for valid in (write("copy.parquet"), write("d/b.jsonl", lines(["new"]))):
        load_corpus("d/a.jsonl" if valid == "copy.parquet" else "d", BYTES, valid=valid)
        assert "also training data" in capsys.readouterr().err


def test_a_bin_is_token_ids_given_its_tokenizer(tokenizer_file):
    tokenizer = load_tokenizer(tokenizer_file())
    expected = load_corpus(write("a.jsonl"), tokenizer).whole
    ids = expected.tokens.astype("<u2")
    for source in (
        write("a.bin", ids.tobytes()),
        (write("0.bin", ids[:77].tobytes()), write("1.bin", ids[77:].tobytes())),
    ):
        loaded = load_corpus(source, tokenizer)
        assert np.array_equal(loaded.whole.tokens, ids) and loaded.train.tokens[-1] == tokenizer.eos_token
        assert (loaded.whole.num_bytes, loaded.whole.documents) == (expected.num_bytes, 100)
    for content, cause in ((b"\1\0\0\x10", "id 4,096 at token 1"), (b"\1\0\1", "whole number of uint16")):
        with pytest.raises(ValueError, match=cause):
            load_corpus(write("b.bin", content), tokenizer)
