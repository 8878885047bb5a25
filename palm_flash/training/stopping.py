"""How a run ends early: it diverges, and nothing more is saved; or a signal comes, and it saves first."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

LOWER_RATE = "start again with a lower learning rate (--lr, or under Muon --muon-lr)"
EXPLODED = 2**24  # times the first loss: fp32 can then no longer hold a change of that first loss's size
MAX_SKIPPED = 50  # updates in a row. fp16 halves its loss scale at each, so by then the scale is not the cause


class Diverged(ValueError):
    """The loss or the weights stopped being finite. Nothing was saved after that."""


class Health:
    def __init__(self, first_loss: float | None = None) -> None:
        self.first_loss, self.skipped = first_loss, 0.0

    def check(self, figures: dict[str, Any], step: int) -> None:
        """Raise on a figure that is not finite, an exploded loss, or gradients that stay unusable."""
        for name, value in figures.items():
            if isinstance(value, float) and not math.isfinite(value):
                _diverged(f"{name} is {value} by step {step}")
        if (loss := figures.get("loss")) is not None:
            self.first_loss = loss if self.first_loss is None else self.first_loss
            if loss > EXPLODED * max(abs(self.first_loss), 1):
                _diverged(f"the loss went from {self.first_loss:.3g} to {loss:.3g} by step {step}")
        if "grad_norm" in figures:  # a mean over the updates that were made
            self.skipped = 0 if figures["grad_norm"] else self.skipped + figures.get("skipped_updates", 0)
            if self.skipped >= MAX_SKIPPED:
                _diverged(f"the {self.skipped:.0f} gradients up to step {step} were not finite")


def _diverged(cause: str) -> NoReturn:
    raise Diverged(f"training diverged: {cause}. Any earlier checkpoint is untouched; {LOWER_RATE}")


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, for the loop to save and stop on. A second Ctrl-C stops at once."""
    signals: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in signals:
            raise KeyboardInterrupt
        signals.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
