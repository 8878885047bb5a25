"""Whatever holds a corpus (a file, an archive, a folder, Python's own library) as one plain file of bytes."""

import gzip
import hashlib
import sys
import sysconfig
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

from palm_flash.data.cache import CHUNK_BYTES, cached, progress, sha256, stamp

# Read as they are, these would train a model on compressed noise without any error.
UNREADABLE = (".7z", ".bz2", ".parquet", ".rar", ".tar", ".tar.gz", ".tgz", ".xz", ".zst")
PASSAGE_BYTES = 4096


def plain_file(path: Path) -> Path:
    """`path` itself, or its text unpacked into the cache."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file() and not _hidden(file.relative_to(path)))
    elif path.is_file():
        files = [path]
    else:
        raise FileNotFoundError(f"there is no file or folder {path}; give a text file, a .gz, a .zip or a folder")
    for file in files:
        if file.name.lower().endswith(UNREADABLE):
            raise ValueError(f"{file} is packed in a form that is not read; give it as plain text, .gz or .zip")
    if path.is_dir():
        return cached("\n".join(map(stamp, files)), ".text", unpack(files))
    if path.suffix.lower() in (".gz", ".zip"):
        return cached(sha256(path), ".text", unpack(files))
    return path


def unpack(files: list[Path]) -> Iterator[bytes]:
    """The content of the files and of their members, with a newline between one text and the next."""
    gap = b""
    with progress("unpacking") as bar:
        for path in files:
            try:
                for member in _members(path):
                    if chunk := member.read(CHUNK_BYTES):
                        yield gap
                        gap = b"\n"
                    while chunk:
                        yield chunk
                        bar.update(len(chunk))
                        chunk = member.read(CHUNK_BYTES)
            # zipfile raises RuntimeError for a password or an unknown method, and ValueError for a bad name or offset.
            except (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError, ValueError) as error:
                raise ValueError(f"{path} is damaged or unreadable ({error}); replace it with a whole copy") from error


def _members(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            for name in sorted(archive.namelist(), key=PurePath):
                if not _hidden(PurePath(name)):
                    with archive.open(name) as member:
                        yield member
    else:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file


def _hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.parts)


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
