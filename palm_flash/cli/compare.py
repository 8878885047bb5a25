"""The compare command."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from palm_flash.cli.flags import parse
from palm_flash.runs.comparison import differences, draw, read_run, table


@dataclass(frozen=True, kw_only=True)
class Compare:
    """Show the settings that differ between runs, and their results: a JSON line per run, and a table on stderr.

    The table puts runs that differ only in their seed in one column, as mean ± standard deviation.
    """

    runs: tuple[str, ...] = ()
    """The run folders to compare, finished or not. They may also be given without this flag."""
    out: str | None = None
    """Also draw the runs' learning curves into this .png, .svg or .pdf file."""
    by: Literal["step", "tokens", "seconds"] = "step"
    """The chart's horizontal axis. seconds counts training time only."""
    metrics: tuple[str, ...] = ()
    """The names in metrics.jsonl to draw. Unset: the loss, the reward and the main validation metrics."""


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
