"""Whatever holds a corpus (a file, an archive, a folder, Python's own library) as one plain file of bytes."""

import hashlib
import json
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from palm_flash.data.cache import cached, sha256
from palm_flash.data.files import File, find_files, parts, unchanged
from palm_flash.data.terminal import progress

PASSAGE_BYTES = 4096


@dataclass
class Summary:
    """What was found while the files were read. It is cached beside their text, so that every start can warn of it."""

    starts: list[int] = field(default_factory=list)  # where the content of each file begins
    tables: int = 0
    separators: int = 0
    empty: int = 0  # documents that were skipped
    text_file: str = ""  # the first file that is no table
    warning: str = ""  # the first about a file


def plain_file(path: Path) -> Path:
    """`path` itself, or its text unpacked into the cache."""
    return joined(find_files(path))[0]


def unpack(files: Iterable[Path], between: bytes = b"\n") -> Iterator[bytes]:
    """The content of the files and of their members, with `between` after each text but the last."""
    return File.local(joined(list(map(File.local, files)), between)[0]).chunks()


def joined(files: list[File], between: bytes = b"\n") -> tuple[Path, Summary]:
    """One local file with the bytes of all."""
    if len(files) == 1 and files[0].path and not files[0].compression and files[0].suffix != ".zip":
        return files[0].path, Summary([0])
    return stored(files, repr(between), lambda file, _: file.chunks(), between)


def stored(
    files: list[File], how: str, read: Callable[[File, Summary], Iterable[bytes]], between: bytes = b""
) -> tuple[Path, Summary]:
    """What `read` makes of each file, joined in the cache under the files' identity and `how`."""
    key, summary = f"{identity(files)} {how}", Summary()

    def chunks() -> Iterator[bytes]:
        size = 0
        with progress("reading") as bar:
            for file in files:
                summary.starts.append(size)
                for part in parts([file]):
                    gap = between if size else b""
                    for chunk in read(part, summary):
                        yield (chunk := gap + chunk)
                        size, gap = size + len(chunk), b""
                        bar.update(len(chunk))

    def as_json() -> Iterator[bytes]:
        for _ in () if summary.starts else chunks():  # the text was in the cache, and its summary was lost
            pass
        yield json.dumps(asdict(summary)).encode()

    path = cached(key, ".text", unchanged(chunks(), files))
    return path, Summary(**json.loads(cached(key, ".found", as_json()).read_text()))


def identity(files: list[File]) -> str:
    """Changes when the files do. One local file goes by its content, so that a copy of it shares its cached work."""
    if len(files) == 1 and files[0].path:
        return f"{sha256(files[0].path)} {files[0].path.name}"
    return "\n".join(file.stamp for file in files)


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
