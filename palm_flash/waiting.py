"""Telling the user what a long wait is for. Any part of the package may use this."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

PATIENCE = 2.0  # seconds


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """If the block lasts, print "Waiting for WHAT ..." on standard error, once, and under torchrun in one process.

    It starts a thread, so it is for work that may take seconds, and not for every step or token.
    """
    timer = threading.Timer(PATIENCE, lambda: tqdm.write(f"Waiting for {what} ...", file=sys.stderr))
    if os.environ.get("RANK", "0") == "0":
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
