"""Watching a run: the progress bar, metrics.jsonl, TensorBoard and the curves."""

import importlib
import sys
from typing import Any

from tqdm import tqdm

from palm_flash.extras import MissingExtra, require
from palm_flash.training import world
from palm_flash.training.run_folder import RunFolder

ON_THE_BAR = {
    "loss": "loss {:.3f}",
    "reward": "reward {:.3f}",
    "tokens_per_second": "{:,.0f} tok/s",
    "mfu": "MFU {:.0%}",
}


class Monitor:
    """The first process shows and writes; the others stay quiet."""

    def __init__(self, folder: RunFolder | None, data_name: str, tensorboard: bool) -> None:
        self.speaks, self.data_name = world.rank() == 0, data_name
        self.folder = folder if self.speaks else None
        self.events = None
        if tensorboard and self.folder is not None:
            self.events = importlib.import_module("torch.utils.tensorboard").SummaryWriter(
                self.folder.path / "tensorboard"
            )
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        pause = 0.2 if sys.stderr.isatty() else 10  # a log file needs few redraws
        self.bar = tqdm(
            total=1, desc=data_name, bar_format=layout, disable=not self.speaks, mininterval=pause, miniters=0
        )

    def log(self, line: dict[str, Any], progress: float) -> None:
        shown = [form.format(line[name]) for name, form in ON_THE_BAR.items() if name in line]
        self.bar.set_postfix_str(", ".join([f"step {line['step']}", *shown]), refresh=False)
        self.bar.update(min(progress, 1) - self.bar.n)
        if self.folder is not None:
            self.folder.log(line)
        if self.events is not None:
            for name, value in line.items():
                if isinstance(value, float):
                    self.events.add_scalar(name, value, line["step"])
                elif isinstance(value, str):
                    self.events.add_text(name, "    " + value.replace("\n", "\n    "), line["step"])  # not as Markdown

    def say(self, text: str) -> None:
        if self.speaks:  # a sample can hold any byte, and control codes would act on the terminal
            self.bar.write("".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text), file=sys.stderr)

    def close(self) -> None:
        self.bar.close()
        if self.events is not None:
            self.events.close()

    def draw_curves(self) -> None:
        """A panel in curves.png for each logged figure."""
        if self.folder is None:
            return
        try:
            figures = require("matplotlib.figure", "curves.png")
        except MissingExtra as error:
            return self.say(str(error))
        history = self.folder.history()
        names = dict.fromkeys(name for line in history for name, value in line.items() if isinstance(value, float))
        names.pop("seconds", None)
        rows = max(-(-len(names) // 3), 1)
        figure = figures.Figure(figsize=(12, 3 * rows), layout="constrained")
        figure.suptitle(self.data_name, parse_math=False)
        for place, name in enumerate(names, start=1):
            points = [(line["step"], line[name]) for line in history if name in line]
            panel = figure.add_subplot(rows, 3, place, title=name, xlabel="step")
            panel.plot(*zip(*points), marker="." if len(points) < 30 else "")
        figure.savefig(self.folder.path / "curves.png", dpi=80)
