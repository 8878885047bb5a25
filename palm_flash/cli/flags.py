"""Flags to configs, and errors to one-line messages."""

import argparse
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import tyro

from palm_flash.extras import MissingExtra
from palm_flash.training import precision, world
from palm_flash.training.run_folder import check_free, stored_progress

Config = TypeVar("Config")
RUNS = Path("runs")


def parse(
    kind: Callable[..., Config], args: list[str], name: str, default: Any = None, description: str | None = None
) -> Config:
    """Build `kind` from flags. Each field of it, and of the dataclasses inside it, is one flag."""
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.AvoidSubcommands)
    options = {} if default is None else {"default": default}
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(
                kind, args=args, prog=f"palm-flash {name}", description=description, config=style, **options
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro draws a titled box around the complaint, and goes on to the help text.
        words = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", complaint.getvalue().strip().partition("\n")[2])
        words = re.split("For full helptext|Argument helptext|Got errors", words)[0]
        raise ValueError(f"{' '.join(words.split())} (palm-flash {name} --help lists the flags)") from None


def parse_run(default: Config, args: list[str], name: str, description: str | None = None) -> Config:
    """The config of a training command: `default`, or on --resume the run's own, with the flags on top.

    `default` is a dataclass with a `TrainConfig` in its field `train`.
    """
    given = peek(args, "out", "steps", "seconds")
    config: Any = default
    out = given.out
    if given.resume:
        out = out or _latest_run(name)
        config = _filled(config, stored_progress(out)["config"])
    elif out is None:
        out = str(next(path for n in itertools.count(1) if not (path := RUNS / f"{name}-{n}").exists()))
    length: dict[str, Any] = {}  # either flag replaces the default's length, in whichever unit that was
    if given.steps is not None or given.seconds is not None:
        length = {"steps": 1, "seconds": None} if given.steps is not None else {"steps": None, "seconds": 1.0}
    config = replace(config, train=replace(config.train, out=out, resume=False, stop_after=None, **length))
    config = parse(type(config), args, name, config, description)
    if not config.train.resume:
        check_free(config.train.out)
    # No process gets past this, and makes the folder, before all have looked for a free one.
    world.join(config.train, precision.pick_device(config.train.device))
    return replace(config, train=replace(config.train, out=world.on_first(lambda: config.train.out)))


def peek(args: list[str], *names: str) -> argparse.Namespace:
    """The few flags that decide what the defaults of the others are. `rest` holds the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(f"--{name}", nargs="?", const="")
    given, given_rest = parser.parse_known_args(args)
    given.resume, given.rest = "--resume" in args, given_rest
    return given


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the program on a user's mistake with one line, and no traceback."""
    try:
        yield
        world.leave()
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, MissingExtra) as error:
        sys.exit("error: " + " ".join(str(error).split("\n")))
    except (RuntimeError, MemoryError) as error:
        if world.joined() and (isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error)):
            sys.exit(
                f"error: rank {world.rank()} lost the other processes ({str(error).splitlines()[0]}). "
                "Any earlier checkpoint is untouched; go on from it with --resume"
            )
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        sys.exit(
            "error: out of memory. Raise --accumulate, add --activation-checkpointing, or use a smaller batch, length "
            "or model. Any earlier checkpoint is untouched"
        )


def _latest_run(name: str) -> str:
    if not (runs := list(RUNS.glob(f"{name}-*/metrics.jsonl"))):
        raise FileNotFoundError(f"there is no run to resume in {RUNS}/; name its folder with --out")
    return str(max(runs, key=lambda path: path.stat().st_mtime).parent)


def _filled(config: Any, stored: dict[str, Any]) -> Any:
    """`config` with the stored values. A field that is newer than the run keeps its class's default."""
    values = {field.name: stored[field.name] for field in fields(config) if field.name in stored}
    if stored.keys() - values.keys():
        raise ValueError("the run to resume was made by another command or a newer version; check --out")
    for name, value in values.items():
        if is_dataclass(inner := getattr(config, name)):
            values[name] = _filled(inner, value)
    return type(config)(**values)
