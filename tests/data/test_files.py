"""Finding and opening files: on this machine, and on servers of the tests' own on loopback."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import socket
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from palm_flash.data import cache, corpus
from palm_flash.data.corpus import load_corpus
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.files import find_files
from palm_flash.data.records import read_records
from palm_flash.data.tokenizer import ByteTokenizer, load_tokenizer

BYTES = ByteTokenizer()
LINES = b'{"text": "one"}\n{"text": "two"}\n'
NOISE = random.Random(0).randbytes(3000)


def write(name, content=b"some words " * 50):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


def names(source):
    return [file.name for file in find_files(source)]


def read(source, **options):
    return load_corpus(source, BYTES, Reading(**options)).whole.tokens.tobytes()


def saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet(*texts):
    return saved(lambda file: pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file))


def test_linked_folders_are_followed_once():
    write("d/real/a.txt"), write("elsewhere/b.txt")
    for link, target in {"d/alias": "real", "d/out": "../elsewhere", "d/real/loop": "..", "d/twice": "out"}.items():
        Path(link).symlink_to(target)
    assert names("d") == names("d/**") == names("d/**/*.txt") == ["d/out/b.txt", "d/real/a.txt"]
    Path("d/gone").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match="d/gone is a link to nothing"):
        names("d")


@pytest.mark.parametrize("source", ["d", "d/*/*.txt", "d/**/*.txt"])
def test_a_folder_that_cannot_be_listed_is_refused_by_name(source, monkeypatch):
    write("d/open/a.txt"), write("d/shut/b.txt")

    def listdir(path, real=os.listdir):  # permissions do not hold back root
        if Path(path).name == "shut":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(OSError, match="cannot list d/shut"):
        names(source)


@pytest.mark.parametrize("folder", ["d/../.hidden", ".hidden", "link", "l*k", "[odd]"])
def test_a_glob_matches_below_any_folder_that_it_spells_out(folder):
    write(".hidden/a.txt", b"a"), write(".hidden/.b.txt"), write("d/c.txt"), write("[odd]/a.txt", b"a")
    Path("link").symlink_to(".hidden")
    assert read(f"{folder}/*.txt") == b"a"


def test_runs_and_the_cache_are_no_part_of_a_folder(capsys):
    write("a.txt.gz", gzip.compress(b"text")), write("runs/new/.palm-flash.json"), write("runs/new/metrics.jsonl")
    write("runs/old/state/progress.json")
    assert read(".") == read(".") == b"text"
    assert "runs/old is a run's folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jpg", b"\xff\xd8\xff\xe0\0\x10JFIF\0" + NOISE),
        ("a.docx", saved(lambda file: zipfile.ZipFile(file, "w").writestr("word/document.xml", NOISE))),
        ("a.npy", saved(lambda file: np.save(file, np.arange(300.0)))),
        ("a.bin", np.arange(300, dtype="<u4").tobytes()),
        ("packed", gzip.compress(LINES)),
        *((f"{code}.txt", "Some текст.\n".encode(code) * 9) for code in ("utf-16", "utf-16-le", "utf-16-be")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused_by_name_unless_raw(name, content):
    write(f"d/{name}", content), write("d/0.txt")
    for source in (f"d/{name}", "d"):
        with pytest.raises(ValueError, match=f"^d/{name} is .*--raw"):
            read(source)
    assert read(f"d/{name}", raw=True) == content


@pytest.mark.parametrize("dtype", ["<u4", "<i8"])
def test_ids_that_are_wider_than_the_tokenizers_are_refused(dtype, tokenizer_file):
    with pytest.raises(ValueError, match=r"a\.bin holds ids wider than .* uint16"):
        load_corpus(write("a.bin", np.arange(200, dtype=dtype).tobytes()), load_tokenizer(tokenizer_file()))


@pytest.mark.parametrize(("name", "pack"), [("a.txt.bz2", bz2.compress), ("a.txt.xz", lzma.compress)])
def test_damage_to_a_later_stream_is_refused(name, pack):
    first, second = pack(b"one "), pack(b"two")
    assert read(write(name, first + b"\0" * 4 + second + b"\0" * 4)) == b"one two"
    for at in (0, 3, len(second) // 2):
        with pytest.raises(ValueError, match="is damaged"):
            read(write(name, first + second[:at] + bytes([second[at] ^ 0x55]) + second[at + 1 :]))


def test_each_cached_file_that_is_cut_short_is_made_again(tokenizer_file):
    tokenizer = load_tokenizer(tokenizer_file())
    whole = load_corpus(write("a.jsonl", LINES * 50), tokenizer).whole
    for path in list(Path("cache").iterdir()):
        os.truncate(path, path.stat().st_size // 4 * 2)
        again = load_corpus("a.jsonl", tokenizer).whole
        assert (again.tokens.tolist(), again.num_bytes) == (whole.tokens.tolist(), whole.num_bytes)


def test_a_corpus_that_is_overwritten_while_it_is_encoded_leaves_no_wrong_cache(tokenizer_file, monkeypatch):
    tokenizer, text = load_tokenizer(tokenizer_file()), b"the fox " * 50

    def overwriting(*args, encode=corpus.encode):
        write("a.txt", b"a lazy dog " * 50)
        yield from encode(*args)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"a\.txt changed while it was being read"):
        patch.setattr(corpus, "encode", overwriting)
        load_corpus(write("a.txt", text), tokenizer)
    assert tokenizer.decode(load_corpus(write("a.txt", text), tokenizer).whole.tokens).encode() == text


def test_the_next_writer_removes_what_a_killed_one_left():
    write(f"out/a.json.{'0' * 32}.partial"), write("out/a.json.mine.partial")
    cache.write_whole(Path("out/a.json"), [b"{}"], "")
    assert sorted(os.listdir("out")) == ["a.json", "a.json.mine.partial"]


def test_a_folder_or_zip_of_records_leaves_out_other_files_with_a_warning(capsys):
    write("d/1.jsonl.xz", lzma.compress(LINES)), write("d/0.csv", b"text\nzero"), write("d/README.md")
    with zipfile.ZipFile("d/2.zip", "w") as archive:
        archive.writestr("a.parquet", parquet("three"))
        archive.writestr("b.jsonl.gz", gzip.compress(b'{"text": "four"}'))
    assert [record.response for record in read_records("d")] == ["zero", "one", "two", "three", "four"]
    assert "README.md is not one of" in capsys.readouterr().err


def test_a_folder_of_another_file_system_is_read_again_after_a_change(tmp_path):
    memory, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{folder}/a.parquet": parquet("one"), f"{folder}/.gitattributes": b"no"})
    assert read(folder) == read(f"{folder}/*.parquet") == read(f"{folder}/a.parquet") == b"one\xff"
    memory.pipe(f"{folder}/b.jsonl.gz", gzip.compress(LINES))
    assert read(folder) == b"one\xffone\xfftwo\xff"
    with pytest.raises(FileNotFoundError, match="no file at"):
        read(f"{folder}/*.zst")


@contextmanager
def serving(answer, monkeypatch):
    """A server's address. `answer(method, path)` gives the status, the headers and the body. No other is reached."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.command, self.path)
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    def only_this_server(host, port, *_, **__):
        assert (host, port) == server.server_address
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_url_reads_as_the_local_file_and_is_downloaded_once_for_each_version(has_versions, monkeypatch):
    files = {"/a.jsonl": LINES, "/a.json": b'[{"text": "one"},\n{"text": "two"}]', "/a.csv": b"text\none\ntwo"}
    files |= {"/a.jsonl.bz2": bz2.compress(LINES), "/a.parquet": parquet("one", "two")}
    downloads = []

    def answer(method, path):
        if (path := path.partition("?")[0]) == "/signed.jsonl":
            return 302, {"Location": f"/a.jsonl?signature={random.random()}"}, b""
        downloads.extend([path] * (method == "GET"))
        if path not in files:
            return 404, {}, b""
        return 200, {"ETag": hash(files[path])} if has_versions else {}, files[path]

    with serving(answer, monkeypatch) as address:
        for path in [*files, "/a.parquet?download=true", "/signed.jsonl"]:
            assert read(address + path) == b"one\xfftwo\xff"
            before = len(downloads)
            assert [record.response for record in read_records(address + path)] == ["one", "two"]
            assert len(downloads) == before + (not has_versions)
        files["/a.jsonl"] = LINES.replace(b"two", b"six")
        assert read(f"{address}/a.jsonl") == b"one\xffsix\xff"
        with pytest.raises(OSError, match=r"cannot list .*/b\.jsonl .*404") as error:
            read(f"{address}/b.jsonl?token=private")
        assert "private" not in str(error.value)


def test_a_url_goes_through_the_proxy_that_the_environment_names(monkeypatch):
    with serving(lambda _, path: (200 if path.startswith("http://") else 404, {}, LINES), monkeypatch) as address:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", address)  # the server is its own proxy, and answers only as that
        assert read(f"{address}/a.jsonl") == b"one\xfftwo\xff"


def test_hub_shards_are_of_one_commit_cached_and_retried(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    old, new = "a" * 40, "b" * 40
    commits = {old: {"0.parquet": parquet("zero"), "1.jsonl": LINES}}
    commits[new] = commits[old] | {"1.jsonl": LINES.replace(b"two", b"six")}
    head, downloads, lookups = [old], [], []

    def answer(method, path):
        path = path.partition("?")[0]
        commit = next((commit for commit in commits if commit in path), head[0])
        if "/me/set" not in path:
            return 404, {}, b"{}"
        if "/resolve/" in path:
            downloads.append(name := path.rpartition("/")[2])
            head[0] = new  # the data set is updated during the read
            return (429, {}, b"") if len(downloads) == 1 else (200, {}, commits[commit][name])
        lookups.extend([path] * ("/tree/" not in path))
        if "/tree/" not in path and len(lookups) in (1, 3, 6):  # each attempt gets one look-up further
            return 429, {}, b"{}"
        tree = [{"type": "file", "path": n, "size": len(d), "oid": str(hash(d))} for n, d in commits[commit].items()]
        return 200, {}, json.dumps(tree if "/tree/" in path else {"id": "me/set", "sha": commit}).encode()

    with serving(answer, monkeypatch) as address:
        monkeypatch.setattr("time.sleep", lambda _: None)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": address, "token": False})
        assert read("hf://datasets/me/set") == b"zero\xffone\xfftwo\xff"
        assert read("hf://datasets/me/set") == b"zero\xffone\xffsix\xff"
        assert read(f"hf://datasets/me/set@{old}/*.jsonl") == b"one\xfftwo\xff"
        assert read_records("hf://datasets/me/set/0.parquet")[0].where == "hf://datasets/me/set/0.parquet:1"
        assert downloads == ["0.parquet", "0.parquet", "1.jsonl", "1.jsonl"]
        with pytest.raises(OSError, match="hf://datasets/me/other"):
            read("hf://datasets/me/other")
