"""Work on a corpus that is done once: files that appear whole or not at all, and hashes remembered between runs."""

import hashlib
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

CHUNK_BYTES = 1 << 20
SMALL_BYTES = 16 << 20  # a file up to this size is cheap enough to read at every start


def progress(description: str, total: int | None = None) -> tqdm:
    """A bar that counts bytes, shown only if the work lasts. A log file keeps every redraw, so it gets few."""
    pause = 0.5 if sys.stderr.isatty() else 10
    return tqdm(desc=description, total=total, unit="B", unit_scale=True, delay=pause, mininterval=pause, leave=False)


def write_whole(path: Path, chunks: Iterable[bytes], otherwise: str) -> None:
    """Write beside `path`, then rename, so that neither a crash nor a second writer leaves half a file there."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:  # already worded by the source of the chunks
            raise
        raise OSError(f"cannot write in {path.parent} ({error.strerror}); make room there, or {otherwise}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def cached(key: str, suffix: str, chunks: Iterable[bytes]) -> Path:
    """The cache's file for `key`. Pass a generator: it runs only if the file is not there yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "palm-flash")
    folder = Path(os.environ.get("PALM_FLASH_CACHE") or default).expanduser()
    path = folder / (hashlib.sha256(os.fsencode(key)).hexdigest()[:32] + suffix)
    if not os.path.exists(path):
        write_whole(path, chunks, otherwise="set PALM_FLASH_CACHE to another folder")
    return path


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
