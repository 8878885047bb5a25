"""Work on data that is done once: files that appear whole or not at all, and hashes remembered between runs."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from palm_flash.data.terminal import progress

CHUNK_BYTES = 1 << 20
SMALL_BYTES = 16 << 20  # a file up to this size is cheap enough to read at every start

Content = Iterable[bytes] | Callable[[str], None]  # a file's bytes, or a function that writes it to a given path


def write_whole(path: Path, chunks: Content, otherwise: str) -> Path:
    """Write beside `path`, then rename, so that neither a crash nor a second writer leaves half a file there.

    A * in the name becomes the file's size. `otherwise` is the advice for a full disk.
    """
    stem = path.name.replace("*", "")
    partial = path.with_name(f"{stem}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            if callable(chunks):
                chunks(str(partial))
            else:
                file.writelines(chunks)
                file.flush()
            os.fsync(file.fileno())
        path = partial.replace(path.with_name(path.name.replace("*", str(partial.stat().st_size))))
        for abandoned in path.parent.glob(f"{stem}.{'?' * 32}.partial"):  # of a writer that was killed, or is slower
            with suppress(OSError):
                abandoned.unlink()
        return path
    except OSError as error:
        if error.errno is None:  # already worded by the source of the chunks
            raise
        raise OSError(f"cannot write in {path.parent} ({error.strerror}); make room there, or {otherwise}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "palm-flash")
    return Path(os.environ.get("PALM_FLASH_CACHE") or default).expanduser()


def cached(key: str, suffix: str, chunks: Content) -> Path:
    """The cache's file for `key`. Pass a generator or a function: it runs only if there is no whole file yet."""
    name = f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}-*{suffix}"

    def whole() -> Path | None:  # its name holds its size, so a file that was cut short is made again
        return next((path for path in folder().glob(name) if path.stem.endswith(f"-{path.stat().st_size}")), None)

    try:
        return whole() or write_whole(folder() / name, chunks, otherwise="set PALM_FLASH_CACHE to another folder")
    except OSError:
        if path := whole():  # another process finished first
            return path
        raise


def opened(key: str, suffix: str, chunks: Content) -> IO[bytes]:
    return cached(key, suffix, chunks).open("rb")


def stamp(path: Path) -> str:
    """Changes when the file does. The ctime catches a rewrite that keeps the size and restores the mtime."""
    stat = path.stat()
    return f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def sha256(path: Path) -> str:
    """The hash of the whole content. A large file is read again only when its stamp changes."""
    size = path.stat().st_size

    def compute() -> Iterator[bytes]:
        digest = hashlib.sha256()
        with progress(f"hashing {path.name}", size) as bar:
            while chunk := file.read(CHUNK_BYTES):
                digest.update(chunk)
                bar.update(len(chunk))
        yield digest.hexdigest().encode()

    with path.open("rb") as file:
        if size <= SMALL_BYTES:
            return next(compute()).decode()
        return cached(stamp(path), ".sha256", compute()).read_text()
