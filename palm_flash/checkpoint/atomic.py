"""Replacing several entries of a folder as one step that a kill cannot split.

New entries are written to `.writing`. Renaming that to `.written` is the commit. The entries then move into place one
by one, and until they have, `current` finds them where they wait. The next save finishes an interrupted move.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WRITING, WRITTEN = ".writing", ".written"


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block ends well, what it holds replaces the entries of those names in `folder`."""
    staging = folder / WRITING
    folder.mkdir(parents=True, exist_ok=True)
    _move_into_place(folder)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        for path in staging.rglob("*"):
            if path.is_file() and not path.is_symlink() and os.access(path, os.W_OK):  # a user's file may be read-only
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        staging.rename(folder / WRITTEN)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _move_into_place(folder)


def current(path: Path) -> Path:
    """Where the newest committed version of `path` is."""
    waiting = path.parent / WRITTEN / path.name
    return waiting if path.name not in ("", "..") and waiting.exists() else path


def _move_into_place(folder: Path) -> None:
    if (written := folder / WRITTEN).exists():
        for entry in sorted(written.iterdir()):
            if (old := folder / entry.name).is_dir():
                shutil.rmtree(old)
            entry.replace(old)
        written.rmdir()
