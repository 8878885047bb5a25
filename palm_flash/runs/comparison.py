"""Runs side by side: the settings that differ, the results, and their curves in one chart."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from palm_flash.extras import require
from palm_flash.runs.settings import OF_THE_LAUNCH

SIGNATURE = "palm-flash compare"  # in a chart's metadata: only a file that has it is ever replaced
FORMATS = (".png", ".svg", ".pdf")
CURVES = ("loss", "reward", "valid_bpb", "valid_loss", "valid_accuracy", "valid_r2", "valid_reward", "valid_kl")
UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
STYLES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # by flag name
    results: dict[str, Any]
    metrics: list[dict[str, Any]]


def differences(runs: list[Run]) -> list[dict[str, Any]]:
    """For each run, the settings on which the runs do not all agree. One that a run lacks is left out of the vote."""
    names = dict.fromkeys(name for run in runs for name in run.settings if name not in OF_THE_LAUNCH)
    values = {name: [run.settings[name] for run in runs if name in run.settings] for name in names}
    differing = [name for name, seen in values.items() if any(value != seen[0] for value in seen)]
    return [{name: run.settings.get(name) for name in differing} for run in runs]


def table(runs: list[Run]) -> str:
    """A column a run, with the settings above the results."""
    rows = [["", *(run.name for run in runs)]]
    for columns in (differences(runs), [run.results for run in runs]):
        names = dict.fromkeys(name for column in columns for name in column)
        rows += [[name, *(_cell(column.get(name)) for column in columns)] for name in names] + [[]] * bool(names)
    widths = [max(len(row[place]) for row in rows if row) for place in range(len(runs) + 1)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows).rstrip()


def draw(runs: list[Run], path: Path, by: str = "step", curves: tuple[str, ...] = ()) -> None:
    """A panel for each of `curves`, with a line for each run that logged it."""
    logged = {name for run in runs for line in run.metrics for name, value in line.items() if isinstance(value, float)}
    if unknown := [name for name in curves if name not in logged] or ([] if logged else ["anything"]):
        raise ValueError(f"no run has logged {unknown[0]}; --metrics can be {', '.join(sorted(logged)) or 'none yet'}")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--out {path} must end in {', '.join(FORMATS)}")
    if path.is_dir() or (path.exists() and SIGNATURE.encode() not in path.read_bytes()):
        raise FileExistsError(f"{path} is there already, and compare did not write it; choose another --out")
    names = curves or [name for name in CURVES if name in logged]
    columns, rows = min(len(names), 3), -(-len(names) // 3)
    size = max(5 * columns, 7), 4 * rows + 0.25 * len(runs)
    figure, lines = require("matplotlib.figure", "compare --out").Figure(figsize=size, layout="constrained"), {}
    for place, name in enumerate(names, start=1):
        panel = figure.add_subplot(rows, columns, place, title=name, xlabel=by, sharex=next(iter(figure.axes), None))
        panel.xaxis.set_major_formatter(lambda value, _: _short(value))
        panel.grid(alpha=0.3)
        for number, run in enumerate(runs):
            if points := [(line[by], line[name]) for line in run.metrics if name in line]:
                style = {
                    "color": f"C{number}",
                    "linestyle": STYLES[number // 10 % 4],
                    "marker": "." * (len(points) < 30),
                }
                (lines[number],) = panel.plot(*zip(*points), **style)
    labels = [_label(run, settings) for run, settings in zip(runs, differences(runs))]
    legend = figure.legend(list(lines.values()), [labels[number] for number in lines], loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110, metadata={"Creator": SIGNATURE})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image.getvalue())


def _label(run: Run, settings: dict[str, Any]) -> str:
    changes = ", ".join(f"{name}={_cell(value)}" for name, value in settings.items() if value is not None)
    return f" {run.name}: {changes}" if 0 < len(changes) < 70 else f" {run.name}"  # a leading _ would hide it


def _short(value: float) -> str:
    """Counts of tokens, written out, would run into each other on an axis."""
    unit, letter = next((pair for pair in UNITS if abs(value) >= pair[0]), (1, ""))
    return f"{value / unit:g}{letter}"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.5g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)
