"""Flags to configs, and errors to messages.

A value comes from a flag, else from the --config file, else from the run that is resumed, else from the default.
"""

import argparse
import filecmp
import io
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, get_origin

import torch

from palm_flash.cli.arguments import Flag, Values, build, flags_of, from_args, from_file
from palm_flash.data.terminal import warn
from palm_flash.distributed import world
from palm_flash.extras import MissingExtra
from palm_flash.runs.folder import stored_settings
from palm_flash.runs.ownership import check_open, has_checkpoint
from palm_flash.runs.settings import OF_THE_LAUNCH, read_toml
from palm_flash.training import precision, user_code
from palm_flash.training.config import LENGTHS

Config = TypeVar("Config")
OUT, RESUME = ("train", "out"), ("train", "resume")
RUNS = Path("runs")
_made: list[Path] = []  # by this process, for runs that named no folder. `plain_errors` removes those that stay empty
OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "size calculation overflowed")
TRAINING_ADVICE = (
    "Raise --accumulate, which gives the same update, or add --activation-checkpointing; else lower --batch-size or "
    "--seq-len, or use a smaller model. Any earlier checkpoint is untouched"
)
MEMORY_ADVICE = {
    **dict.fromkeys(("pretrain", "sft", "reward", "dpo"), TRAINING_ADVICE),
    **dict.fromkeys(("ppo", "grpo"), f"Lower --minibatches or --max-new-tokens if it was sampling. {TRAINING_ADVICE}"),
    **dict.fromkeys(("eval", "score"), "Lower --batch-size or --seq-len, or use a smaller model"),
    "generate": "Lower --batch-size, --num-samples, --best-of or --max-new-tokens, or use a smaller model",
}


@dataclass(frozen=True)
class Sources:
    """The flags that say where the others' defaults come from."""

    config: str | None = None
    """A TOML file of settings, with lines such as batch_size = 32. Flags on the command line override it."""
    preset: str | None = None
    """A named model size with its training settings. The defaults shown here are the preset's."""


def parse(
    kind: Callable[..., Config],
    args: list[str],
    name: str,
    default: Any = None,
    description: str | None = None,
    positional: str | None = None,
) -> Config:
    """Build `kind` from flags. Each field of it, and of the dataclasses inside it, is one flag.

    Arguments that follow no flag go to the field named `positional`.
    """
    flags = flags_of(kind, default)
    values = from_args(flags, args, name, description or _about(kind), positional)
    if missing := [flag.spelling for flag in flags.values() if flag.default is MISSING and flag.path not in values]:
        raise ValueError(f"give {' and '.join(missing)} (palm-flash {name} --help lists the flags)")
    return build(kind, default, values)


def parse_run(default: Config, args: list[str], name: str, description: str | None = None) -> Config:
    """The config of a training command: `default`, or on --resume the run's own, with the file and the flags on top.

    `default` is a dataclass with a `TrainConfig` in its field `train`.
    """
    flags, sources = flags_of(type(default), default), flags_of(Sources)
    flags |= sources if name == "pretrain" else {"config": sources["config"]}
    given = from_args(flags, args, name, description or _about(type(default)))
    layers = [from_file(flags, given["config",], name) if given.get(("config",)) else {}, given]
    given = layers[0] | given
    out, resume = given.get(OUT), given.get(RESUME, False)
    if resume and OUT not in given:
        out = latest_run(name)
    stored = stored_settings(Path(out)) if resume and out else {}
    if out and stored and (has_checkpoint(out) or given.keys() <= {OUT, RESUME}):  # one that never saved may change
        layers.insert(0, _stored(flags, stored))
    values: Values = {}
    for layer in layers:
        if any(layer.get(("train", unit)) is not None for unit in LENGTHS):  # it replaces a length in any unit
            values |= {("train", unit): None for unit in LENGTHS}
        values |= layer
    config = build(type(default), default, values | {OUT: out})
    if not config.train.dry_run:
        # A refusal here comes before the data is read, and before a running job's GPU memory is touched.
        world.join(config.train, precision.pick_device(config.train.device))
        if out is not None:
            world.on_first(lambda: check_open(Path(out), resume))
        elif OUT not in given:  # --out None asks for no folder
            config = replace(config, train=replace(config.train, out=world.on_first(lambda: _new_folder(name))))
    if name != "pretrain":  # which knows the files behind its folders and patterns, and checks those
        _warn_of_overlap(config)
    return config


def peek(args: list[str], *names: str) -> argparse.Namespace:
    """The few flags, or keys of the --config file, that decide the others' defaults. `rest` is the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(*{f"--{name.replace('_', '-')}", f"--{name.replace('-', '_')}"}, nargs="?", const="")
    given, given_rest = parser.parse_known_args(args)
    file = None if "config" in names else peek(args, "config").config
    keys = read_toml(file) if file else {}
    for name, value in vars(given).items():
        text = str(keys.get(name)) if value is None else value
        setattr(given, name, None if text == "None" else text)
    given.resume, given.rest = "--resume" in args or keys.get("resume") is True, given_rest
    return given


def latest_run(command: str) -> str | None:
    runs = list(RUNS.glob(f"{command}-*/metrics.jsonl"))
    return str(max(runs, key=lambda path: path.stat().st_mtime).parent) if runs else None


def _new_folder(command: str) -> str:
    """Make the next free runs/COMMAND-N. That is atomic, so runs that start together get one each."""
    if not RUNS.exists():
        _made.append(RUNS.absolute())
    elif not RUNS.is_dir():
        raise FileExistsError(f"{RUNS} is a file, so there is no {RUNS / command}-1; name a folder with --out")
    RUNS.mkdir(exist_ok=True)  # a broken link fails here, and does not make every number look taken
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (path := RUNS / f"{command}-{number}").mkdir(parents=True)
            break
    _made.append(path.absolute())
    return str(path)


@contextmanager
def plain_errors(command: str = "pretrain") -> Iterator[None]:
    """End the program on a user's mistake with one line. An error in the user's own code keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # a model can write any character
    format_warning, warnings.formatwarning = warnings.formatwarning, _one_line
    try:
        yield
        world.leave()
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, MissingExtra) as error:
        if user_code.raised(error):
            raise
        if isinstance(error, BrokenPipeError):  # the reader, such as head, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        sys.exit("error: " + " ".join(str(error).split("\n")))
    except (RuntimeError, MemoryError) as error:
        if world.joined() and (isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error)):
            sys.exit(
                f"error: rank {world.rank()} lost the other processes ({str(error).splitlines()[0]}). "
                "Any earlier checkpoint is untouched; go on from it with --resume"
            )
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY):
            sys.exit(f"error: out of memory. {MEMORY_ADVICE.get(command, 'Use a smaller model, or a larger machine')}")
        raise
    finally:
        warnings.formatwarning = format_warning
        while _made:
            with suppress(OSError):  # a folder that holds something stays
                _made.pop().rmdir()


def _one_line(message: Warning | str, *args: Any, **kwargs: Any) -> str:
    erase_bar = "\r\x1b[K" * sys.stderr.isatty()
    return f"{erase_bar}warning: {' '.join(str(message).split())}\n"


def _about(kind: Any) -> str:
    doc = kind.__doc__ or ""
    return "" if doc.startswith(f"{kind.__name__}(") else doc  # a dataclass with none is given its signature


def _stored(flags: dict[str, Flag], stored: dict[str, Any]) -> Values:
    """A run's own values. A field that is newer than the run gets its class's default, not a preset's."""
    if stored.keys() - flags.keys():
        raise ValueError("the run to resume was made by another command or a newer version; check --out")
    values: Values = {}
    for name, flag in flags.items():
        value = stored.get(name, getattr(flag.owner, flag.path[-1], MISSING))
        if value is not MISSING and name not in OF_THE_LAUNCH:
            values[flag.path] = get_origin(flag.sequence)(value) if isinstance(value, list) else value
    return values


def _warn_of_overlap(config: Any) -> None:
    data, valid = getattr(config, "data", None) or getattr(config, "prompts", None), getattr(config, "valid", None)
    are_files = all(isinstance(path, str) and os.path.isfile(path) for path in (data, valid))
    if are_files and filecmp.cmp(str(data), str(valid), shallow=False):
        warn(f"--valid {valid} is the training file, or a copy of it, so nothing is held out; give another file")
