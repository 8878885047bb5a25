"""Run folders of format version 1, which had no ledger and did not log their tokens."""

from pathlib import Path
from typing import Any

from palm_flash.checkpoint.atomic import current

MARKS = {"summary.json": b'"data_sha256"', "curves.png": b"Matplotlib", "samples.jsonl": b'"before"'}


def own_files(folder: Path) -> list[Path]:
    """The files that such a run wrote, known by what they hold."""
    paths = {current(folder / name): mark for name, mark in MARKS.items()}
    return [path for path, mark in paths.items() if path.is_file() and mark in path.read_bytes()]


def began(folder: Path) -> bool:
    """Whether such a run started in `folder`. One that never saved left only its metrics."""
    if not (metrics := folder / "metrics.jsonl").is_file():
        return False
    with metrics.open("rb") as file:
        line = file.readline(2**16)
    return not line or (line.startswith(b'{"step": 1, "loss": ') and b'"grad_norm"' in line)


def with_tokens(metrics: list[dict[str, Any]], progress: dict[str, Any]) -> list[dict[str, Any]]:
    """Each line that lacks a count of tokens gets one, from the run's average per step."""
    per_step = progress["tokens"] / max(progress["step"], 1) if progress else 0
    return [{"tokens": round(line["step"] * per_step)} | line for line in metrics]
