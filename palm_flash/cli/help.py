"""`--help`: an example, the flags that most runs need, and then the rest in groups. A field's docstring is its help."""

import ast
import inspect
import itertools
import shutil
import textwrap
from dataclasses import MISSING, is_dataclass
from typing import Literal, get_args, get_origin

from palm_flash.cli.fields import Flag
from palm_flash.layers.config import PaLMConfig
from palm_flash.training.config import TrainConfig

EXAMPLES = {
    "pretrain": "--data book.txt --preset 1m --epochs 2 --out runs/base",
    "sft": "--model runs/base --data chats.jsonl --epochs 2 --out runs/sft",
    "reward": "--model runs/sft --data pairs.jsonl --epochs 1 --out runs/reward",
    "dpo": "--model runs/sft --data pairs.jsonl --epochs 1 --out runs/dpo",
    "ppo": "--model runs/sft --prompts prompts.txt --reward runs/reward --steps 100 --out runs/ppo",
    "grpo": "--model runs/sft --prompts prompts.txt --reward runs/reward --steps 100 --out runs/grpo",
    "compare": "runs/base runs/wide --by tokens --out chart.png",
    "generate": '--model runs/base --prompt "Once upon a time"',
    "chat": "--model runs/sft",
    "eval": "--model runs/base --data other-book.txt",
    "score": "--model runs/reward --data pairs.jsonl",
    "judge": "--model runs/ppo --against runs/sft --prompts held-out.txt --judge runs/other-reward",
    "label": "--model runs/sft --prompts prompts.txt --out pairs.jsonl",
    "inspect": "--data chats.jsonl",
    "tokenizer": "--data book.txt --vocab-size 8192 --out my-tokenizer",
    "quantize": "--model runs/sft --out sft-int8",
    "export": "--model runs/sft --out exported",
}
COMMON = "data prompts preset model reward out steps epochs batch_size seq_len lr resume config dry_run"
GROUPS = {  # of TrainConfig; what they leave of it is the optimizer's
    "length of the run, in place of --steps": "seconds tokens",
    "speed and memory": "device precision accumulate activation_checkpointing fp8 compile cuda_graphs parallel timeout",
    "logging and checkpoints": "log_every eval_every save_every stop_after keep tensorboard wandb",
}
ORDER = ("flags", "data and task", "architecture", "optimization", *GROUPS)
METAVARS = {int: "N", float: "X"}
INDENT = 28


def help_text(command: str, about: str, flags: dict[str, Flag], positional: str | None = None) -> str:
    width = min(shutil.get_terminal_size().columns, 120)
    trains = any(flag.owner is TrainConfig for flag in flags.values())
    groups = {"common flags": [flags[name] for name in COMMON.split() if trains and name in flags]}
    rest = [flag for flag in flags.values() if flag not in groups["common flags"]]
    groups |= {title: [flag for flag in rest if (_group(flag) if trains else "flags") == title] for title in ORDER}
    words = f"{positional.upper()} " if positional else ""
    parts = [f"usage: palm-flash {command} {words}[FLAGS]", textwrap.fill(" ".join(about.split()), width)]
    if command in EXAMPLES:
        parts.append(f"example:\n  palm-flash {command} {EXAMPLES[command]}")
    docs = {owner: _docstrings(owner) for owner in {flag.owner for flag in flags.values()}}
    for title, members in groups.items():
        lines = [_entry(flag, docs[flag.owner].get(flag.path[-1], ""), width, positional) for flag in members]
        parts.append("\n".join([f"{title}:", *lines]) if lines else "")
    return "\n\n".join(filter(None, parts))


def _group(flag: Flag) -> str:
    if flag.owner is TrainConfig:
        return next((title for title, names in GROUPS.items() if flag.name in names.split()), "optimization")
    return "architecture" if flag.owner is PaLMConfig else "data and task"


def _entry(flag: Flag, doc: str, width: int, positional: str | None) -> str:
    kind = get_args(flag.sequence)[0] if flag.sequence else flag.scalars[0]
    value = "|".join(map(str, get_args(kind))) if get_origin(kind) is Literal else METAVARS.get(kind, "TEXT")
    usage = f"{flag.spelling} {value}{' ...' * bool(flag.sequence)}"
    if flag.is_switch:
        usage = f"{flag.spelling}, --no-{flag.spelling[2:]}" if flag.default else flag.spelling
    if flag.default is MISSING:
        doc += " (required)"
    elif flag.default not in (None, "", (), []) and flag.default is not False:
        doc += f" (default: {'on' if flag.default is True else flag.default})"
    head = f"  {flag.name.upper() if flag.name == positional else usage}"
    lines = textwrap.wrap(" ".join(doc.split()), max(width - INDENT, 30), break_on_hyphens=False)
    first = head.ljust(INDENT) + lines.pop(0) if lines and len(head) < INDENT - 1 else head
    return "\n".join([first, *(" " * INDENT + line for line in lines)])


def _docstrings(config: type) -> dict[str, str]:
    """The string under each field. Python keeps none of them, so they are read from the source."""
    docs = {}
    for base in filter(is_dataclass, reversed(config.__mro__)):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for field, after in itertools.pairwise(getattr(definition, "body", [])):
            match field, after:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(doc))):
                    docs[name] = doc
    return docs
