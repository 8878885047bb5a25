"""Whatever holds a corpus (a file, an archive, a folder, Python's own library) as one plain file of bytes."""

import hashlib
import json
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from palm_flash.data.cache import CHUNK_BYTES, cached, sha256
from palm_flash.data.files import File, find_files, parts, unchanged
from palm_flash.data.terminal import progress

PASSAGE_BYTES = 4096


class Joined(NamedTuple):
    path: Path
    starts: list[int]  # where the content of each file begins
    notes: dict[str, str]  # what the user should know of it, to be said at every start


def plain_file(path: Path) -> Path:
    """`path` itself, or its text unpacked into the cache."""
    return joined(find_files(path)).path


def joined(files: list[File], between: bytes = b"\n") -> Joined:
    """One local file with the bytes of all."""
    if len(files) == 1 and files[0].path and not files[0].compression and files[0].suffix != ".zip":
        return Joined(files[0].path, [0], {})
    return stored(files, repr(between), lambda files, _: unpack(files, between))


def stored(files: list[File], how: str, read: Callable[[Iterable[File], dict[str, str]], Iterable[bytes]]) -> Joined:
    """What `read(files, notes)` makes of the files, kept in the cache under their identity and `how`."""
    key, size, starts, notes = f"{identity(files)} {how}", 0, [], dict[str, str]()

    def noted() -> Iterator[File]:
        for file in files:
            starts.append(size)
            yield file

    def chunks() -> Iterator[bytes]:
        nonlocal size
        for chunk in unchanged(read(noted(), notes), files):
            size += len(chunk)
            yield chunk

    def summary() -> Iterator[bytes]:
        for _ in () if starts else chunks():  # the text was in the cache, and its summary was lost
            pass
        yield json.dumps([starts, notes]).encode()

    return Joined(cached(key, ".text", chunks()), *json.loads(cached(key, ".summary", summary()).read_text()))


def identity(files: list[File]) -> str:
    """Changes when the files do. One local file goes by its content, so that a copy of it shares its cached work."""
    if len(files) == 1 and files[0].path:
        return f"{sha256(files[0].path)} {files[0].path.name}"
    return "\n".join(file.stamp for file in files)


def unpack(files: Iterable[Path | File], between: bytes = b"\n") -> Iterator[bytes]:
    """The content of the files and of their members, with `between` after each text but the last."""
    gap = b""
    with progress("unpacking") as bar:
        for part in parts(file if isinstance(file, File) else File.local(file) for file in files):
            with part.unpacked() as content:
                if chunk := content.read(CHUNK_BYTES):
                    yield gap
                    gap = between
                while chunk:
                    yield chunk
                    bar.update(len(chunk))
                    chunk = content.read(CHUNK_BYTES)


def builtin_file() -> Path:
    """Python's documentation topics and top-level standard modules: a few MB of text that every machine has."""
    library = Path(sysconfig.get_path("stdlib"))
    return cached(f"built-in {sys.version} {library}", ".text", _passages(library))


def _passages(library: Path) -> Iterator[bytes]:
    from pydoc_data.topics import topics

    modules = sorted(path for path in library.glob("*.py") if path.stem in sys.stdlib_module_names)
    texts = [topics[name].encode() for name in sorted(topics)] + [path.read_bytes() for path in modules]
    # Topics quote one another at length, and a repeat would put training text into validation.
    paragraphs = dict.fromkeys(paragraph for text in texts for paragraph in text.split(b"\n\n"))
    passages = [b""]
    for paragraph in paragraphs:
        if len(passages[-1]) >= PASSAGE_BYTES:
            passages.append(b"")
        passages[-1] += paragraph + b"\n\n"
    # A fixed shuffle gives every split the same mix of prose and code.
    yield from sorted(passages, key=lambda passage: hashlib.sha256(passage).digest())
