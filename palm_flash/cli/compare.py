"""The compare command."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from palm_flash.cli.flags import parse
from palm_flash.runs.comparison import Run, differences, draw, table
from palm_flash.runs.folder import read_metrics, stored_progress
from palm_flash.runs.ownership import Ledger, has_checkpoint
from palm_flash.runs.settings import flatten, read_toml


@dataclass(frozen=True, kw_only=True)
class Compare:
    """The settings that differ between runs, beside their results: a JSON line a run, and a table on standard error."""

    runs: tuple[str, ...] = ()
    """Run folders, finished or not."""
    out: str | None = None
    """Also draw their curves, in this .png, .svg or .pdf file."""
    by: Literal["step", "tokens", "seconds"] = "step"
    """The chart's horizontal axis. Seconds are those of training alone."""
    metrics: tuple[str, ...] = ()
    """The figures of metrics.jsonl to draw. Unset: the loss, the reward and the main held-out figures."""


def run_compare(args: list[str]) -> None:
    flags = parse(Compare, args, "compare", positional="runs")
    if not flags.runs:
        raise ValueError("give the run folders: palm-flash compare RUN RUN ...")
    runs = [read_run(folder) for folder in flags.runs]
    if flags.out is not None:
        draw(runs, Path(flags.out), flags.by, flags.metrics)
    for run, settings in zip(runs, differences(runs)):
        print(json.dumps({"run": run.name, "settings": settings, **run.results}), flush=True)
    print(table(runs), file=sys.stderr)


def read_run(folder: str) -> Run:
    """A run that has not finished gives its latest evaluation."""
    path = Path(folder)
    try:
        metrics, progress = read_metrics(path), stored_progress(path) if has_checkpoint(path) else {}
        written = Ledger(path).find("summary.json")
        summary = json.loads(written.read_bytes()) if written else {}
        settings = (progress or summary).get("config") or _first_settings(path)
        last = metrics[-1] if metrics else {"step": 0}
        results: dict[str, Any]
        if summary and summary["steps"] >= last["step"]:  # else it was resumed since
            results = {"status": "diverged" if "diverged" in summary else "finished"}
            results |= {name: value for name, value in summary.items() if type(value) in (int, float)}
        else:
            results = {"status": "unfinished", "steps": last["step"], "train_seconds": last.get("seconds", 0.0)}
            results |= {name: value for line in metrics for name, value in line.items() if name.startswith("valid_")}
        if metrics and "tokens" not in metrics[0]:  # version 1 did not log them, so they follow from the mean step
            per_step = progress["tokens"] / progress["step"] if progress else 0
            metrics = [{"tokens": round(line["step"] * per_step)} | line for line in metrics]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder} has a damaged or foreign metrics.jsonl or summary.json ({error!r})") from error
    if metrics and "diverged" not in results.values():  # a diverged run's last line is from before it did
        results |= {"tokens": metrics[-1]["tokens"], "last_loss": last.get("loss")}
    results |= {"warning": "worse than it began"} if "warning" in summary else {}
    facts = {"path": "; ".join(summary["path"].values())} if "path" in summary else {}  # shows an edited model
    facts |= {"data_hash": digest[:8]} if (digest := progress.get("data_hash")) else {}
    return Run(folder, flatten(settings) | facts, results, metrics)


def _first_settings(path: Path) -> dict[str, Any]:
    if (file := Ledger(path).find("config.toml")) is None:
        raise FileNotFoundError(f"{path} is no run folder; give the --out of a training command")
    return read_toml(str(file))
