"""The download, against a server on loopback that holds a small stand-in for the file."""

import hashlib
import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from palm_flash.data.corpus import enwik8, load_corpus
from palm_flash.data.tokenizer import ByteTokenizer

TEXT = b"<page>stand-in</page>" * 100


def zipped(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("enwik8", text)
    return buffer.getvalue()


ARCHIVE = zipped(TEXT)
OK = b"HTTP/1.0 200 OK\r\n\r\n"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.wfile.write(server.reply)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = 0, OK + ARCHIVE
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(enwik8, "URL", f"http://127.0.0.1:{server.server_port}/enwik8.zip")
        monkeypatch.setattr(enwik8, "ZIP_BYTES", len(ARCHIVE))
        monkeypatch.setattr(enwik8, "ZIP_SHA256", hashlib.sha256(ARCHIVE).hexdigest())
        monkeypatch.setattr(enwik8, "TEXT_SHA256", hashlib.sha256(TEXT).hexdigest())
        yield server
        server.shutdown()


def test_it_is_downloaded_once_and_then_becomes_the_default(server, capsys):
    for source in ["enwik8", "enwik8", None]:
        loaded = load_corpus(source, ByteTokenizer())
        assert (loaded.name, loaded.whole.tokens.tobytes()) == ("enwik8", TEXT)
    assert server.requests == 1 and os.listdir("data") == ["enwik8.zip"]
    assert "using enwik8" in capsys.readouterr().err


@pytest.mark.parametrize(
    "reply",
    [b"", b"not http\r\n", b"HTTP/1.0 404 Gone\r\n\r\n", OK + b"<html>Log in", OK + ARCHIVE[:-1], OK + ARCHIVE * 2],
    ids=["hang-up", "garbage", "404", "login page", "cut short", "too long"],
)
def test_a_failed_download_says_where_to_put_the_file_and_leaves_none(server, reply):
    server.reply = reply
    with pytest.raises(OSError, match=r"^the download of enwik8 .* by hand and put it at .*enwik8\.zip$"):
        enwik8.fetch()
    assert os.listdir("data") == []


@pytest.mark.parametrize(("path", "pack"), [(enwik8.TEXT, bytes), (enwik8.ZIP, zipped)])
def test_a_copy_placed_by_hand_is_used_and_checked(server, path, pack):
    path.parent.mkdir()
    path.write_bytes(pack(TEXT))
    assert enwik8.fetch().read_bytes() == TEXT
    for wrong in [pack(TEXT.upper()), pack(TEXT)[:100]]:
        path.write_bytes(wrong)
        with pytest.raises(ValueError, match=r"is not enwik8 .* delete it"):
            enwik8.fetch()
        assert path.read_bytes() == wrong
    assert server.requests == 0
