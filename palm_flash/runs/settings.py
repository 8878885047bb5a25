"""A run's settings under their flags' names: to check a resume against, to compare, and to write as config.toml."""

import json
import sys
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from palm_flash.layers.config import PaLMConfig

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RENAMED = {"start_from": "model"}  # in pretraining, the field `model` is the architecture
# These say how one launch went about a run. A repeat of the run has its own.
OF_THE_LAUNCH = ("out", "resume", "stop_after", "dry_run")
# Settings that leave the mathematics of a run alone, or only lengthen it. A resume may change these and no others.
FREE_SETTINGS = {
    *OF_THE_LAUNCH,
    *("steps", "seconds", "tokens", "log_every", "eval_every", "save_every", "keep", "tensorboard", "wandb"),
    *("device", "precision", "fp8", "compile", "cuda_graphs", "activation_checkpointing", "accumulate"),
    *("attn_backend", "flash_attn", "parallel", "context_parallel", "timeout"),
    *("data", "valid", "prompts", "columns", "model", "reward"),  # what these give is compared by its hash
}
# What a run had, if it is older than one of these settings.
DEFAULTS = {field.name: field.default for field in fields(PaLMConfig) if field.default is not MISSING}
DEFAULTS["lr_schedule"] = "linear"


def flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """Nested configs as one. An outer name hides an inner one, as ppo's `epochs` does."""
    flat: dict[str, Any] = {}
    for value in settings.values():
        flat |= flatten(value) if isinstance(value, dict) else {}
    return flat | {RENAMED.get(name, name): value for name, value in settings.items() if not isinstance(value, dict)}


def changed(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """The first difference that a resume cannot allow, in words."""
    old, new = (
        flatten(settings | {"train": settings.get("train", {}) | {"epochs": None}})  # as a length, it is free
        for settings in (old, new)
    )
    old = DEFAULTS | old
    if "mix" not in old:  # an earlier release, which read some files raw without being asked
        old.pop("raw", None)
    names = (name for name in sorted(old.keys() & new.keys() - FREE_SETTINGS) if old[name] != new[name])
    return next((f"{name}={old[name]}, not {new[name]}" for name in names), None)


def as_toml(settings: dict[str, Any]) -> str:
    """JSON's scalars and lists are TOML's too, but for a raw DEL. TOML has no None, so that is written as a text."""
    lines = ["# To repeat this run, give this file to the same command as --config. Flags win over it."]
    for name, value in flatten(settings).items():
        if name not in OF_THE_LAUNCH:
            text = json.dumps("None" if value is None else value, ensure_ascii=False)
            lines.append(f"{name} = {text}".replace("\x7f", "\\u007f"))
    return "\n".join(lines) + "\n"


def read_toml(file: str | Path) -> dict[str, Any]:
    try:
        keys = tomllib.loads(Path(file).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"--config {file}: {error.strerror}; name a TOML file of settings") from error
    except ValueError as error:
        raise ValueError(f'{file} is not TOML in UTF-8 ({error}); write lines like data = "book.txt"') from error
    except RecursionError:
        raise ValueError(f'{file} is nested too deeply; write lines like data = "book.txt"') from None
    return {key.replace("-", "_"): value for key, value in keys.items()}
