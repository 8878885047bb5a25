"""enwik8: the first 100,000,000 bytes of a 2006 dump of English Wikipedia, from Matt Mahoney's text benchmark."""

import hashlib
import http.client
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from palm_flash.data.cache import CHUNK_BYTES, sha256, write_whole
from palm_flash.data.corpus.sources import plain_file
from palm_flash.data.terminal import progress

URL = "https://mattmahoney.net/dc/enwik8.zip"
ZIP_BYTES = 36_445_475
ZIP_SHA256 = "547994d9980ebed1288380d652999f38a14fe291a6247c157c3d33d4932534bc"
TEXT_SHA256 = "2b49720ec4d78c3c9fabaee6e4179a5e997302b3a70029f30f2d582218c024a8"
TIMEOUT_SECONDS = 30
TEXT = Path("data/enwik8")
ZIP = Path("data/enwik8.zip")


def find() -> Path | None:
    """The copy under ./data, if there is one."""
    return next((path for path in (TEXT, ZIP) if path.is_file()), None)


def fetch() -> Path:
    """The checked text, downloaded first if ./data has no copy."""
    path = find()
    if path is None:
        write_whole(path := ZIP, _download(), otherwise="run from another folder")
    try:
        text = plain_file(path)
        if sha256(text) != TEXT_SHA256:
            raise ValueError("its SHA-256 is not the published one")
    except ValueError as error:
        raise ValueError(f"{path} is not enwik8 ({error.__cause__ or error}); delete it, then {_by_hand()}") from error
    return text


def _download() -> Iterator[bytes]:
    request = urllib.request.Request(URL, headers={"User-Agent": "palm-flash"})
    digest, size = hashlib.sha256(), 0
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply, progress("enwik8", ZIP_BYTES) as bar:
            while size <= ZIP_BYTES and (chunk := reply.read1(CHUNK_BYTES)):
                digest.update(chunk)
                size += len(chunk)
                bar.update(len(chunk))
                yield chunk
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"the download of enwik8 failed ({str(error).strip()}); try again, or {_by_hand()}") from error
    if digest.hexdigest() != ZIP_SHA256:
        raise OSError(f"the download of enwik8 is damaged (wrong SHA-256, {size:,} bytes); try again, or {_by_hand()}")


def _by_hand() -> str:
    return f"fetch {URL} by hand and put it at {ZIP.absolute()}"
