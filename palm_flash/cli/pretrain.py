"""The flags of `train.py` and `palm-flash pretrain`."""

import json
from pathlib import Path
from typing import Any

from palm_flash.cli.flags import latest_run, parse_run, peek
from palm_flash.data.bpe import size_asked
from palm_flash.data.tokenizer import load_tokenizer
from palm_flash.distributed import world
from palm_flash.runs.folder import stored_settings
from palm_flash.tasks.pretrain import PretrainConfig, pretrain
from palm_flash.tasks.pretrain.config import with_model_class
from palm_flash.tasks.pretrain.recipes import RECIPES, recipe
from palm_flash.tasks.pretrain.start import continuing


def pretrain_config(args: list[str]) -> PretrainConfig:
    given = peek(args, "preset", "device", "data", "model", "num-tokens", "model-class", "out")
    model_class = given.model_class
    if given.resume and model_class is None and (out := given.out or latest_run("pretrain")):
        model_class = stored_settings(Path(out)).get("model_class")
    data = None if given.model or peek(args, "config").config else given.data  # those bring settings of their own
    default = with_model_class(recipe(given.preset, given.device or "auto", data), model_class)
    if given.model:
        default = continuing(default, given.model)
    about = f"Train a PaLM on a corpus. --preset NAME sets the defaults below: {', '.join(RECIPES)}, or dN for depth N."
    config = parse_run(default, args, "pretrain", about)
    if given.num_tokens is not None and config.tokenizer is not None:  # a preset's vocabulary grows unasked
        needed = size_asked(config.tokenizer) or load_tokenizer(config.tokenizer).vocab_size
        if config.model.num_tokens < needed:
            raise ValueError(
                f"--num-tokens {config.model.num_tokens} cannot hold the tokenizer's {needed:,} tokens; leave it out"
            )
    return config


def print_summary(summary: dict[str, Any]) -> None:
    """A run's results as one JSON line. The rest of the summary is in the run folder."""
    if world.rank() == 0:
        results = {name: value for name, value in summary.items() if name not in ("config", "versions", "data_sha256")}
        print(json.dumps({"out": summary["config"]["train"]["out"], **results}))


def run_pretrain(args: list[str]) -> None:
    print_summary(pretrain(pretrain_config(args)))
