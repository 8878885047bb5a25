"""The folder of a run that names none: runs/COMMAND-N."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from palm_flash.runs.ownership import this_process

RUNS = Path("runs")
CLAIM = ".palm-flash.claim-"  # with the name of the process that made the folder


def claim(command: str) -> str:
    """Make the next free folder. That is atomic, so runs that start together get one each."""
    if RUNS.exists() and not RUNS.is_dir():
        raise FileExistsError(f"{RUNS} is a file, so there is no {RUNS / command}-1; name a folder with --out")
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = RUNS / f"{command}-{number}"
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    (path / f"{CLAIM}{this_process()}").touch()  # until the run starts
    return str(path)


def latest(command: str) -> str | None:
    runs = list(RUNS.glob(f"{command}-*/metrics.jsonl"))
    return str(max(runs, key=lambda path: path.stat().st_mtime).parent) if runs else None


@contextmanager
def removing_unused() -> Iterator[None]:
    """A command that stops on a mistake before its run has started leaves no folder behind."""
    had_runs = RUNS.exists()
    try:
        yield
    finally:
        for mark in RUNS.glob(f"*/{CLAIM}{this_process()}"):
            with suppress(OSError):  # a folder that holds something stays
                mark.unlink()
                mark.parent.rmdir()
                if not had_runs:
                    RUNS.rmdir()
