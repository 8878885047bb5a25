"""Runs side by side: the settings that differ, the results, and their curves in one chart."""

import io
import itertools
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from palm_flash.checkpoint.folder import read_json
from palm_flash.extras import require
from palm_flash.layers.config import PaLMConfig
from palm_flash.runs import v1
from palm_flash.runs.folder import read_metrics, stored_progress, stored_settings
from palm_flash.runs.ownership import Ledger, has_checkpoint
from palm_flash.runs.settings import OF_THE_LAUNCH, flatten

WIDTH, CELL_WIDTH = 100, 30  # of the table, in characters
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
    own_options: frozenset[str] = frozenset()  # the settings that its model's `config_class` adds


def read_run(folder: str) -> Run:
    path = Path(folder)
    metrics, progress = read_metrics(path), stored_progress(path) if has_checkpoint(path) else {}
    summary = read_json(file) if (file := Ledger(path).find("summary.json")) else {}
    if not (config := (progress or summary).get("config") or stored_settings(path)):
        raise FileNotFoundError(f"{path} is no run folder; give the --out of a training command")
    try:
        metrics = v1.with_tokens(metrics, progress)
        settings, results = flatten(config), _results(summary, metrics)
        settings |= {"path": "; ".join(summary["path"].values())} if "path" in summary else {}  # shows an edited model
        settings |= {"data_hash": progress["data_hash"][:8]} if progress else {}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder} has a damaged or foreign metrics.jsonl or summary.json ({error!r})") from error
    shape = config["model"] if isinstance(config.get("model"), dict) else {}
    return Run(folder, settings, results, metrics, frozenset(shape) - {field.name for field in fields(PaLMConfig)})


def _results(summary: dict[str, Any], metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """A run that has not finished gives its latest evaluation."""
    last = metrics[-1] if metrics else {"step": 0}
    results: dict[str, Any]
    if summary and summary["steps"] >= last["step"]:  # else it was resumed since
        results = {"status": "diverged" if "diverged" in summary else "finished"}
        results |= {name: value for name, value in summary.items() if type(value) in (int, float) or name == "verdict"}
    else:
        results = {"status": "unfinished", "steps": last["step"], "train_seconds": last.get("seconds", 0.0)}
        results |= {name: value for line in metrics for name, value in line.items() if name.startswith("valid_")}
    if metrics and results["status"] != "diverged":  # a diverged run's last line is from before it did
        results |= {"tokens": last["tokens"], "last_loss": last.get("loss")}
    return results | ({"warning": "worse than it began"} if "warning" in summary else {})


def differences(runs: list[Run]) -> list[dict[str, Any]]:
    """For each run, the settings on which the runs do not all agree. A run that is older than a setting has no say."""
    names = dict.fromkeys(name for run in runs for name in run.settings if name not in OF_THE_LAUNCH)
    own = {name for run in runs for name in run.own_options}
    values = {name: [run.settings.get(name) for run in runs if name in run.settings or name in own] for name in names}
    differing = [name for name, seen in values.items() if any(value != seen[0] for value in seen)]
    return [{name: run.settings.get(name) for name in differing} for run in runs]


def table(runs: list[Run]) -> str:
    """A column for each group of runs that differ only in their seed. Columns that do not fit go on below."""
    settings = differences(runs)
    setting_names = list(settings[0])
    result_names = list(dict.fromkeys(name for run in runs for name in run.results))
    columns = [["", *setting_names, "", *result_names]]
    for group in _groups(runs, settings):
        column = [_listed([runs[i].name for i in group])]
        column += [_listed([settings[i][name] for i in group]) for name in setting_names]
        columns.append([*column, "", *(_spread([runs[i].results.get(name) for i in group]) for name in result_names)])
    labels, *others = ([textwrap.wrap(cell, CELL_WIDTH) or [""] for cell in column] for column in columns)
    blocks = [[labels]]
    for wrapped in others:
        if sum(_width(each) + 2 for each in blocks[-1]) + _width(wrapped) > WIDTH:
            blocks.append([labels])
        blocks[-1].append(wrapped)
    return "\n\n".join(map(_side_by_side, blocks))


def _groups(runs: list[Run], settings: list[dict[str, Any]]) -> list[list[int]]:
    """The runs' places, by group. A run that stopped early or repeats a seed would distort the mean, and stays out."""
    groups: list[tuple[tuple, dict[Any, int]]] = []
    for place, (run, own) in enumerate(zip(runs, settings)):
        seed, status = run.settings.get("seed"), run.results["status"]
        splits_by_seed = "valid_share" in run.settings and run.settings.get("valid") is None
        seeded = ("seed", "data_hash") if splits_by_seed else ("seed",)
        key = [own[name] for name in own if name not in seeded], status, status == "finished" or run.results["steps"]
        if (group := next((seeds for other, seeds in groups if other == key and seed not in seeds), None)) is None:
            groups.append((key, group := {}))
        group[seed] = place
    return [list(group.values()) for _, group in groups]


def _listed(values: list[Any]) -> str:
    return ", ".join(dict.fromkeys(map(_cell, values)))


def _spread(values: list[Any]) -> str:
    """The mean and the sample standard deviation of numbers that differ."""
    if not all(type(value) in (int, float) for value in values) or len(set(values)) == 1:
        return _listed(values)
    return f"{_cell(statistics.fmean(values))} ± {_cell(float(f'{statistics.stdev(values):.2g}'))}"


def _width(column: list[list[str]]) -> int:
    return max(len(line) for cell in column for line in cell)


def _side_by_side(columns: list[list[list[str]]]) -> str:
    widths = list(map(_width, columns))
    lines = (line for row in zip(*columns) for line in itertools.zip_longest(*row, fillvalue=""))
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def draw(runs: list[Run], path: Path, by: str = "step", curves: tuple[str, ...] = ()) -> None:
    """Write the chart of `curves`, or of the main figures, to `path`."""
    logged = figures_of(runs)
    if unknown := [name for name in curves if name not in logged] or ([] if logged else ["anything"]):
        raise ValueError(f"no run has logged {unknown[0]}; --metrics can be {', '.join(sorted(logged)) or 'none yet'}")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--out {path} must end in {', '.join(FORMATS)}")
    if path.is_dir() or (path.exists() and SIGNATURE.encode() not in path.read_bytes()):
        raise FileExistsError(f"{path} is there already, and compare did not write it; choose another --out")
    names = curves or [name for name in CURVES if name in logged]
    image = chart(runs, names, by, format=path.suffix[1:].lower(), dpi=110, metadata={"Creator": SIGNATURE})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image)


def figures_of(runs: list[Run]) -> list[str]:
    """The names of all that can be drawn."""
    lines = (line for run in runs for line in run.metrics)
    return list(dict.fromkeys(name for line in lines for name, value in line.items() if isinstance(value, float)))


def chart(runs: list[Run], names: Sequence[str], by: str, **options: Any) -> bytes:
    """An image with a panel for each of `names`, and a line for each run that logged it. `options` are `savefig`'s."""
    columns, rows = min(len(names), 3), -(-len(names) // 3)
    size = max(5 * columns, 7), 4 * rows + 0.25 * len(runs)
    figure, lines = require("matplotlib.figure", "drawing a chart").Figure(figsize=size, layout="constrained"), {}
    for place, name in enumerate(names, start=1):
        panel = figure.add_subplot(rows, columns, place, title=name, xlabel=by, sharex=next(iter(figure.axes), None))
        panel.xaxis.set_major_formatter(lambda value, _: _short(value))
        panel.grid(alpha=0.3)
        for number, run in enumerate(runs):
            if points := [(line[by], line[name]) for line in run.metrics if name in line]:
                style, marker = STYLES[number // 10 % 4], "." if len(points) < 30 else ""
                (lines[number],) = panel.plot(*zip(*points), color=f"C{number}", linestyle=style, marker=marker)
    labels = [_label(run, settings) for run, settings in zip(runs, differences(runs))]
    legend = figure.legend(list(lines.values()), [labels[number] for number in lines], loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(image := io.BytesIO(), **options)
    return image.getvalue()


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
