"""The files that a path, folder, glob or URL names, each opened as the bytes that it holds once unpacked."""

import bz2
import gzip
import io
import lzma
import os
import re
import time
import uuid
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from palm_flash.data import cache
from palm_flash.data.cache import CHUNK_BYTES
from palm_flash.data.terminal import warn
from palm_flash.extras import MissingExtra, require

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
ARCHIVES = (".7z", ".rar", ".tar", ".tgz")
RUN_MARKS = (".palm-flash.json", ".palm-flash.lock", "state/progress.json")  # a run's folder holds one of these
UNSTABLE = ("name", "url", "last_commit", "security")  # details of a remote file that change while its bytes do not
RETRY_SECONDS = (1, 2, 4, 8, 16)  # the waits before a listing that was rate-limited is asked for again
HEAD_BYTES = 1 << 16  # of a file, which show what kind it is

Source = str | Path | Sequence[str | Path]


class BadData(ValueError):
    """A fault in what a file holds."""


@dataclass(frozen=True)
class File:
    name: str  # as messages give it
    stamp: str  # changes when the file does
    open: Callable[[], IO[bytes]]
    path: Path | None = None  # if it is on this machine
    archive: str | None = None  # the zip that holds it
    given: str = ""  # the argument that named it, which may be a folder or a glob

    @classmethod
    def local(cls, path: Path) -> "File":
        return cls(str(path), cache.stamp(path), lambda: path.open("rb"), path)

    @property
    def compression(self) -> str | None:
        suffix = PurePath(self.name).suffix.lower()
        return suffix if suffix in COMPRESSIONS else None

    @property
    def suffix(self) -> str:
        """That of the content: .jsonl for a.jsonl.gz."""
        name = PurePath(self.name.lower())
        return (name.with_suffix("") if self.compression else name).suffix

    @contextmanager
    def unpacked(self) -> Iterator[Any]:
        with _naming(self.archive or self.name), self.open() as file:
            if self.compression == ".gz":
                yield gzip.GzipFile(fileobj=file)
            elif self.compression in (".bz2", ".xz"):
                decompressor = bz2.BZ2Decompressor if self.compression == ".bz2" else lzma.LZMADecompressor
                yield io.BufferedReader(_Streams(file, decompressor), CHUNK_BYTES)
            elif self.compression:  # the zstandard package would take a file that is cut short for a whole one
                stream = require("pyarrow", f"Reading {self.name}").input_stream(file, compression="zstd")
                yield io.BufferedReader(stream, CHUNK_BYTES)
            else:
                yield file

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        with self.unpacked() as content:
            yield from iter(lambda: content.read(size), b"")

    def head(self) -> bytes:
        return next(self.chunks(HEAD_BYTES), b"")


class _Streams(io.RawIOBase):
    """Compressed streams, one after another. Python's own bz2 and xz files stop in silence at a damaged later one."""

    def __init__(self, file: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self.file, self.decompressor, self.stream = file, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = b""
        while not text:
            packed = b""
            if self.stream.eof:
                packed = self.stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # streams may be padded
                    if not (packed := self.file.read(CHUNK_BYTES)):
                        return 0
                self.stream = self.decompressor()
            elif self.stream.needs_input and not (packed := self.file.read(CHUNK_BYTES)):
                raise EOFError("it ends within a compressed stream")
            text = self.stream.decompress(packed, len(buffer))
        buffer[: len(text)] = text
        return len(text)


def arguments(source: Source) -> list[str]:
    return [str(source)] if isinstance(source, str | Path) else list(map(str, source))


def find_files(source: Source) -> list[File]:
    """In the order given. The files of a folder or a glob are in name order, without the hidden ones."""
    names = arguments(source)
    if not names or "" in names:  # an unset shell variable; as a path it would mean the whole current folder
        raise ValueError("the name of the data is empty; give a file, a folder, a glob or a URL")
    files = [
        replace(file, given=shown(name)) for name in names for file in (_remote if "://" in name else _local)(name)
    ]
    for file in files:
        if file.suffix in ARCHIVES:
            raise ValueError(f"{file.name} is packed in a form that is not read; unpack it, and give the folder")
    return files


def shown(name: str) -> str:
    """Without a URL's query or fragment, which hide the suffix and may hold a password."""
    return re.split("[?#]", name)[0] if name.startswith(("http://", "https://")) else name


def short_name(source: Source) -> str:
    first, *others = arguments(source)
    name = shown(first) if "://" in first else Path(first).expanduser().absolute().name
    return f"{name} and {len(others)} more" if others else name


def parts(files: Iterable[File]) -> Iterator[File]:
    """The files, with each zip replaced by its members. A member can be opened until the next is taken."""
    for file in files:
        if file.suffix != ".zip":
            yield file
            continue
        with file.unpacked() as packed, zipfile.ZipFile(packed) as archive:
            for name in sorted(archive.namelist(), key=PurePath):
                if not (name.endswith("/") or _hidden(PurePath(name).parts)):
                    yield File(f"{file.name}/{name}", file.stamp, partial(archive.open, name), archive=file.name)


def unchanged(chunks: Iterable[bytes], files: Iterable[File]) -> Iterator[bytes]:
    """`chunks`, which are made from `files`, then an error if one of those was rewritten meanwhile."""
    yield from chunks
    for file in files:
        if file.path and cache.stamp(file.path) != file.stamp:
            raise BadData(f"{file.name} changed while it was being read; run again once it is written")


def _local(name: str) -> list[File]:
    """A glob, which unlike Python's own stops at a folder that it cannot list, and follows a loop of links once."""
    found = [Path()]
    for part in Path(name).expanduser().parts:
        folders = [path for path in found if path.is_dir()]
        found = _walk(folders) if part == "**" else [entry for folder in folders for entry in _entries(folder, part)]
    if not found:
        raise FileNotFoundError(f"there is no file or folder {name}; give a file, a folder, a glob or a URL")
    found = _walk(found)
    if broken := [path for path in found if not path.exists()]:
        raise FileNotFoundError(f"{broken[0]} is a link to nothing; mend or remove it")
    return [File.local(path) for path in found if path.is_file()]


def _walk(roots: list[Path]) -> list[Path]:
    """The roots and all that is below them. Links go last, so a folder that has two names is found by its own."""
    found, entered, waiting = set(), set(), deque(roots)
    while waiting:
        if (path := waiting.popleft()).is_dir():
            if path.resolve() in entered:
                continue
            entered.add(path.resolve())
            for entry in _entries(path, "*"):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(entry)
        found.add(path)
    return sorted(found)


def _entries(folder: Path, pattern: str) -> Iterator[Path]:
    """What matches in a folder. Hidden files, and what palm-flash itself writes, match only their own name."""
    if pattern != "*" and os.path.lexists(folder / pattern):
        yield folder / pattern
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise OSError(f"cannot list {folder} ({error.strerror}); make it readable, or name the files") from error
    for entry in (folder / name for name in names if fnmatch(name, pattern) and not _hidden([name])):
        if not entry.is_dir():
            yield entry
        elif any(os.path.exists(entry / mark) for mark in RUN_MARKS):
            warn(f"{entry} is a run's folder, so it is left out of the data")
        elif entry.resolve() != cache.folder().resolve():
            yield entry


def _remote(url: str, waits: Sequence[float] = RETRY_SECONDS) -> list[File]:
    if url.startswith("hf://"):
        require("huggingface_hub", f"Reading {url}")
    try:
        files = list(_listing(url))
    except Exception as error:  # each file system has its own errors, and its HTTP client's
        # huggingface_hub retries a download by itself, but not its look-ups of a repository.
        if waits and getattr(getattr(error, "response", None), "status_code", None) == 429:
            time.sleep(waits[0])
            return _remote(url, waits[1:])
        cause = " ".join(str(error.__cause__ or error).split())[:200].replace(url, shown(url))
        raise OSError(f"cannot list {shown(url)} ({cause}); check the name, your access and the connection") from error
    if not files:
        raise FileNotFoundError(f"there is no file at {url}; check the name (a data set is hf://datasets/OWNER/NAME)")
    return files


def _listing(url: str) -> Iterator[File]:
    """The files at a URL. Each is downloaded into the cache when it is first opened."""
    import fsspec

    is_web = url.startswith(("http://", "https://"))
    options = {"client_kwargs": {"trust_env": True}} if is_web else {}  # so that HTTPS_PROXY is honoured
    system, path = fsspec.url_to_fs(url, skip_instance_cache=True, **options)  # a kept one would remember its listings
    path, revision = _pinned(system, path) if url.startswith("hf://") else (path, "")
    if is_web and not (shown(url).endswith("/") or "*" in shown(url)):  # to list it would be to download it
        matches = [path]
    else:
        matches = system.glob(f"{path.rstrip('/')}/**" if "*" not in path and system.isdir(path) else path)
    for match in sorted(matches, key=PurePath):
        is_hidden = _hidden(set(PurePath(match).parts) - set(PurePath(path).parts))  # unless the URL spells it out
        if is_hidden or match.endswith("/") or (info := system.info(match))["type"] != "file":
            continue
        name = (match if is_web else system.unstrip_protocol(match)).replace(revision, "")
        stamp = f"{name} {sorted((key, value) for key, value in info.items() if key not in UNSTABLE)}"
        if is_web and not info.keys() & {"ETag", "Last-Modified"}:  # nothing would show that it has changed
            stamp += uuid.uuid4().hex
        download = _naming(shown(name))(partial(system.get_file, match))
        yield File(shown(name), stamp, partial(cache.opened, stamp, ".download", download))


def _pinned(system: Any, path: str) -> tuple[str, str]:
    """An hf:// path at the commit that its branch has now, so that all shards are of one version; and that @commit."""
    from huggingface_hub import HfApi

    place = system.resolve_path(path)
    if not hasattr(place, "repo_id"):  # a bucket has no versions
        return path, ""
    api = HfApi(system.endpoint, system.token)
    commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha or place.revision
    kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    path = f"{kind}{place.repo_id}@{commit}/{place.path_in_repo}".rstrip("/")
    system.resolve_path(path)  # here a failure raises, where `isdir` and `glob` would take it for a missing file
    return path, f"@{commit}"


def _hidden(names: Iterable[str]) -> bool:
    return any(name.startswith(".") or name == "__pycache__" for name in names)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (BadData, MissingExtra, MemoryError):
        raise
    except Exception as error:  # each compression, pyarrow and each file system's HTTP client has its own errors
        cause = " ".join(str(error).split())
        if "too much memory for decoding" in cause:
            raise BadData(f"{name} has a zstd window over 128 MiB; unpack it with zstd -d --long=31") from error
        fix = "check your access and the connection" if "://" in name else "replace it with a whole copy"
        raise BadData(f"{name} is damaged or unreadable ({cause}); {fix}") from error
