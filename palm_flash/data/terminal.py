"""What the user sees while data is read: warnings, progress, and text from a file."""

import os
import re
import sys

from tqdm import tqdm


def printable(text: str) -> str:
    """`text` with its control characters spelled out, as in \\x1b, so that a terminal shows them and obeys none."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def warn(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # under torchrun, every process reads the data
        print(f"warning: {printable(message)}", file=sys.stderr)


def progress(description: str, total: int | None = None) -> tqdm:
    """A bar that counts bytes, shown only if the work lasts. A log file keeps every redraw, so it gets few."""
    pause = 0.5 if sys.stderr.isatty() else 10
    return tqdm(desc=description, total=total, unit="B", unit_scale=True, delay=pause, mininterval=pause, leave=False)
