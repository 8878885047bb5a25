"""Watching a run: the progress bar, metrics.jsonl, the loggers and the curves. None of them can end a run."""

import importlib
import io
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from palm_flash.data.terminal import printable
from palm_flash.distributed import world
from palm_flash.runs.comparison import Run, chart, figures_of
from palm_flash.runs.folder import RunFolder
from palm_flash.runs.ownership import Ledger
from palm_flash.runs.settings import flatten
from palm_flash.waiting import waiting_for

LINE_SECONDS = 10
ON_THE_BAR = {
    "loss": "loss {:.3f}",
    "reward": "reward {:.3f}",
    "tokens_per_second": "{:,.0f} tok/s",
    "mfu": "MFU {:.0%}",
}


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self.events = importlib.import_module("torch.utils.tensorboard").SummaryWriter(folder / "tensorboard")

    def log(self, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if isinstance(value, float):
                self.events.add_scalar(name, value, line["step"])
            elif isinstance(value, str):
                self.events.add_text(name, "    " + value.replace("\n", "\n    "), line["step"])  # not as Markdown

    def close(self, results: dict[str, Any] | None) -> None:
        self.events.close()


class Wandb:
    """`identity` stays the same through resumes, so that they continue one run of the service."""

    def __init__(self, settings: dict[str, Any], folder: Path | None = None, identity: str | None = None) -> None:
        wandb = importlib.import_module("wandb")
        self.run = wandb.init(
            dir=folder,
            id=os.environ.get("WANDB_RUN_ID") or identity,
            name=os.environ.get("WANDB_NAME") or (folder and folder.resolve().name),
            resume=os.environ.get("WANDB_RESUME") or "allow",
            reinit="create_new",  # the caller may have a run of their own
            settings=wandb.Settings(console="off"),  # or it wraps our standard output
        )
        self.run.config.update(flatten(settings), allow_val_change=True)
        # A resume logs the steps since the last save again. wandb's own step only goes up, and would drop them.
        self.run.define_metric("*", step_metric="step")

    def log(self, line: dict[str, Any]) -> None:
        self.run.log(line)

    def close(self, results: dict[str, Any] | None) -> None:
        """`results` is None if the run ended on an error."""
        self.run.summary.update({name: value for name, value in (results or {}).items() if name != "config"})
        self.run.finish(exit_code=int(results is None))


class Monitor:
    """The first process shows and writes; the others stay quiet. Given `wandb`, the run's settings, it logs there."""

    def __init__(
        self, folder: RunFolder | None, data_name: str, tensorboard: bool, wandb: dict[str, Any] | None = None
    ) -> None:
        self.speaks, self.data_name = world.rank() == 0, data_name
        self.folder = folder = folder if self.speaks else None
        self.results: dict[str, Any] | None = None  # for the loggers, once the run has ended well
        self.failed: set[str] = set()
        self.loggers: dict[str, TensorBoard | Wandb] = {}
        if tensorboard and folder is not None:
            with self.optional("TensorBoard"):
                self.loggers["TensorBoard"] = TensorBoard(folder.path)
        if wandb is not None and self.speaks:
            with self.optional("wandb"):
                self.loggers["wandb"] = Wandb(wandb, folder.path, Ledger(folder.path).id) if folder else Wandb(wandb)
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.redraws, self.line_due = self.speaks and sys.stderr.isatty(), 0.0  # a log file gets whole lines instead
        screen, pause = (sys.stderr, 0.2) if self.redraws else (io.StringIO(), math.inf)
        self.bar = tqdm(total=1, desc=data_name, bar_format=layout, file=screen, mininterval=pause, miniters=0)

    @contextmanager
    def optional(self, name: str) -> Iterator[None]:
        """For work that training does not depend on. Its first failure is reported."""
        try:
            with waiting_for(name):
                yield
        except Exception as error:
            if name not in self.failed:
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                self.say(f"warning: {name} failed, and the run goes on without it ({cause})")
            self.failed.add(name)

    def log(self, line: dict[str, Any], progress: float) -> None:
        shown = [form.format(line[name]) for name, form in ON_THE_BAR.items() if name in line]
        self.bar.set_postfix_str(", ".join([f"step {line['step']}", *shown]), refresh=False)
        self.bar.update(min(progress, 1) - self.bar.n)
        if not self.redraws and (progress >= 1 or time.monotonic() >= self.line_due):
            self.say(str(self.bar))
            self.line_due = time.monotonic() + LINE_SECONDS
        if self.folder is not None:
            self.folder.log(line)
        self._send(line)

    def show_sample(self, sample: str, step: int) -> None:
        """It joins the line that was logged last."""
        self.say(f"--- sample ---\n{sample}\n--------------")
        if self.folder is not None:
            self.folder.amend({"sample": sample})
        self._send({"step": step, "sample": sample})

    def _send(self, line: dict[str, Any]) -> None:
        for name in self.loggers.keys() - self.failed:
            with self.optional(name):
                self.loggers[name].log(line)

    def say(self, text: str) -> None:
        if self.speaks:  # a sample can hold any byte, and control codes would act on the terminal
            tqdm.write(printable(text), file=sys.stderr)

    def summarize(self, summary: dict[str, Any]) -> None:
        if self.folder is not None:
            self.folder.summarize(summary)

    def close(self) -> None:
        self.bar.close()
        for name, logger in self.loggers.items():
            with self.optional(name):
                logger.close(self.results)

    def draw_curves(self) -> None:
        """A panel in curves.png for each logged figure."""
        if self.folder is not None:
            with self.optional("curves.png"):
                runs = [Run(self.data_name, {}, {}, self.folder.history())]
                names = [name for name in figures_of(runs) if name != "seconds"]
                self.folder.write("curves.png", chart(runs, names, "step", format="png", dpi=70))
