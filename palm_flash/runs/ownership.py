"""What a run may write. It never replaces a file that it did not write, and one process holds it at a time.

A folder that has one of the `ENTRIES` is refused. Every other file goes through the `Ledger`, which remembers what the
run wrote, and picks another name when the user has a file under the usual one.
"""

import errno
import hashlib
import itertools
import json
import os
import platform
import re
import shutil
import sys
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from palm_flash.checkpoint.atomic import WRITING, WRITTEN, current, replacing
from palm_flash.checkpoint.folder import file_hash, read_json
from palm_flash.runs import v1

LEDGER, LOCK = ".palm-flash.json", ".palm-flash.lock"
ENTRIES = ("model", "state", "metrics.jsonl", "summary.json", "config.json", "model.safetensors")
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json")
STATE_FILE = re.compile(r"state(-\d{5}-of-\d{5})?\.safetensors")  # the whole, or one process's slice
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def this_process() -> str:
    """A name for this process that differs from machine to machine."""
    return hashlib.sha256(f"{platform.node()} {os.getpid()}".encode()).hexdigest()[:16]


def has_checkpoint(folder: str | Path) -> bool:
    return (current(Path(folder) / "state") / "progress.json").is_file()


def check_free(folder: str | Path | None, restart: bool = False) -> None:
    """Raise unless a run can start in `folder`. To `restart` is to take the place of a run that never saved."""
    if folder is None:
        return
    path = Path(folder)
    for part in (path, *path.parents):
        if part.exists() and not part.is_dir():
            raise FileExistsError(f"{part} is a file; --out names a folder")
    for part in (path.resolve(), *path.resolve().parents):
        if part.name in ("model", "state", WRITING, WRITTEN) and _began(part.parent):
            raise FileExistsError(f"{folder} is where the run in {part.parent} saves; choose another --out")
    replaceable = ("metrics.jsonl", "summary.json") if _began(path) else ()
    taken = [name for name in ENTRIES if os.path.lexists(current(path / name))]
    foreign = [name for name in taken if name not in replaceable]
    if foreign and not has_checkpoint(path):
        raise FileExistsError(
            f"{folder} already holds {foreign[0]}, which a run would replace, and no checkpoint; choose another --out"
        )
    if foreign or (taken and not restart):
        raise FileExistsError(f"{folder} already holds a run; add --resume to go on with it, or choose another --out")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Hold the run against other processes. The lock is the operating system's, so a kill releases it."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, fallback_to_soft=False)  # a lock that outlived a kill would stop every resume
    try:
        lock.acquire(timeout=0.5)  # long enough for another process that only looks
    except Timeout:
        raise BlockingIOError(
            f"the run in {folder} is still going in another process, which holds its lock; "
            "wait for it or stop it, or choose another --out"
        ) from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in NO_LOCKS:
            raise
        text = f"the file system of {folder} has no locks, so nothing stops a second job from writing to this run"
        warnings.warn(text, stacklevel=1)
    try:
        yield
    finally:
        lock.release()


def check_open(folder: Path, resume: bool) -> None:
    """Raise unless a run could start or resume in `folder` now."""
    with held(folder) if (folder / LOCK).exists() else nullcontext():
        if not (resume and has_checkpoint(folder)):
            check_free(folder, restart=resume)
    for part in (folder / "model", folder / "state"):  # each save removes these two folders, and puts new ones there
        if part.is_symlink():
            raise ValueError(f"{part} is a link, which a save would replace; put the real folder in its place")
        if locked := next((path for path, _, _ in os.walk(part) if not os.access(path, os.W_OK)), None):
            raise PermissionError(f"{locked} is read-only, so no save could replace it; make it writable")


class Ledger:
    """The files that a run wrote. It is read afresh for each change, which is made inside `committing`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.staging, path = folder, folder / WRITING, current(folder / LEDGER)
        unlisted = v1.own_files(folder) if has_checkpoint(folder) and not path.exists() else []
        stored: dict = (
            read_json(path) if path.exists() else {"files": {file.name: file_hash(file) for file in unlisted}}
        )
        if not (isinstance(stored.get("files"), dict) and isinstance(stored.get("kept", []), list)):
            raise ValueError(f"{path} is damaged; restore it from a copy, or delete it")
        self.id: str = stored.get("id") or uuid.uuid4().hex[:16]  # the run's name for a logger
        self.files: dict[str, str] = stored["files"]  # the hash of each as it was written
        self.kept: list[str] = stored.get("kept", [])  # earlier models, oldest first
        self.writer: str | None = stored.get("writer")  # the process that last wrote here

    @contextmanager
    def committing(self) -> Iterator["Ledger"]:
        """What the block puts in `staging` is committed together with the ledger, so a kill cannot part the two."""
        with replacing(self.folder):
            yield self
            stored = {"id": self.id, "writer": this_process(), "files": self.files, "kept": self.kept}
            (self.staging / LEDGER).write_text(json.dumps(stored, indent=2))

    def write(self, name: str, content: str | bytes) -> None:
        path = self.staging / self._free_name(name)
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        self.files[path.name] = file_hash(path)

    def keep_model(self, step: int) -> None:
        """Copy the model of `step`, which the staged one is about to replace."""
        name = self._free_name(f"step-{step}")
        (self.staging / name).mkdir()
        for file in MODEL_FILES:
            if (source := self.folder / "model" / file).exists():
                self.files[f"{name}/{file}"] = file_hash(shutil.copyfile(source, self.staging / name / file))
        self.kept = [*(old for old in self.kept if old != name and (self.folder / old).exists()), name]

    def drop_models(self, keep: int) -> None:
        """Delete all but the last `keep` of the earlier models. One that the user has touched in any way stays."""
        for name in self.kept[:-keep]:
            folder, written = self.folder / name, {file for file in self.files if file.startswith(f"{name}/")}
            if folder.is_dir() and not folder.is_symlink():
                found = {f"{name}/{path.name}" for path in folder.iterdir()}
                if found <= written and all(map(self.is_ours, found)):
                    shutil.rmtree(folder)
            self.files = {file: digest for file, digest in self.files.items() if file not in written}
        self.kept = self.kept[-keep:]

    def carry_over(self) -> None:
        """A save replaces model/ and state/ whole. What the user put in them, such as a model card, goes along."""
        for old in (path for part in ("model", "state") for path in (self.folder / part).glob("*")):
            is_old_state = old.parent.name == "state" and STATE_FILE.fullmatch(old.name)  # perhaps in more slices
            new = self.staging / old.parent.name / old.name
            if not is_old_state and new.parent.is_dir() and not new.exists():
                if old.is_dir() and not old.is_symlink():
                    shutil.copytree(old, new, symlinks=True)
                else:
                    shutil.copy2(old, new, follow_symlinks=False)

    def is_ours(self, name: str) -> bool:
        path = current(self.folder / name)
        return name in self.files and path.is_file() and not path.is_symlink() and self.files[name] == file_hash(path)

    def find(self, wanted: str) -> Path | None:
        """The file that the run wrote as `wanted`, or beside a user's file of that name. An untouched one is best."""
        stem, suffix = os.path.splitext(wanted)
        names = [name for name in self.files if re.fullmatch(rf"{stem}(-\d+)?\{suffix}", name)]
        paths = [current(self.folder / name) for name in sorted(names, key=self.is_ours, reverse=True)]
        return next(filter(Path.is_file, paths), None)

    def _free_name(self, wanted: str) -> str:
        stem, suffix = os.path.splitext(wanted)
        names = itertools.chain([wanted], (f"{stem}-{number}{suffix}" for number in itertools.count(2)))
        name = next(name for name in names if not os.path.lexists(self.folder / name) or self.is_ours(name))
        if name != wanted:
            print(f"{self.folder / wanted} is not as this run wrote it, so it stays; writing {name}", file=sys.stderr)
        return name


def _began(folder: Path) -> bool:
    """Whether one of our runs started in `folder`."""
    return current(folder / LEDGER).exists() or has_checkpoint(folder) or v1.began(folder)
