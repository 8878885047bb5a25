"""A config's fields as flags: one for each field of a dataclass, and of the dataclasses inside it.

A field's type says how its value is read, from the command line or from a TOML file, and its docstring is its help.
"""

import argparse
import ast
import difflib
import inspect
import itertools
import os
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from palm_flash.layers.config import PaLMConfig
from palm_flash.runs.settings import RENAMED, read_toml
from palm_flash.training.config import TrainConfig

Values = dict[tuple[str, ...], Any]  # by the path of each field
WORDS = {int: "a whole number", float: "a number", bool: "true or false"}
METAVARS = {int: "N", float: "X"}
VALUE = "\0"  # put before each value, so that argparse takes none for a flag. No real argument can hold it.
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
SECTIONS = {  # of a training command's help, in order. `_section` places the flags that are not named here
    "common flags": COMMON,
    "data and task": "",
    "architecture": "",
    "optimization": "",
    "length of the run, in place of --steps": "seconds tokens",
    "speed and memory": "device precision accumulate activation_checkpointing fp8 compile cuda_graphs parallel timeout",
    "logging and checkpoints": "log_every eval_every save_every stop_after keep tensorboard wandb",
}


@dataclass(frozen=True)
class Flag:
    name: str  # with underscores, as in a config file
    path: tuple[str, ...]  # of fields, from the outermost config
    owner: type  # the config that has the field
    kinds: tuple[Any, ...]  # the members of its type
    default: Any  # MISSING if it is required

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        return bool in self.kinds

    @property
    def sequence(self) -> Any:
        """The member of its type that holds several values, if any."""
        return next((kind for kind in self.kinds if get_origin(kind) in (tuple, list)), None)

    @property
    def scalars(self) -> list[Any]:
        return [kind for kind in self.kinds if kind is not NoneType and kind != self.sequence]

    def read(self, given: Any, source: str) -> Any:
        """The field's value, from a text or list of the command line or from a TOML value. `source` words errors."""
        items = given if isinstance(given, list) else [given]
        if items == ["None"] and NoneType in self.kinds:
            return None
        if self.sequence and (len(items) != 1 or not self.scalars):
            kinds = _members(get_args(self.sequence)[0])
            return get_origin(self.sequence)(_read(kinds, item, source) for item in items)
        if len(items) != 1:
            raise ValueError(f"{source} takes one value, not {given!r}")
        return _read(self.scalars, items[0], source)


def flags_of(kind: Any, default: Any = None, path: tuple[str, ...] = ()) -> dict[str, Flag]:
    """By name. An outer field hides an inner one of the same name."""
    flags: dict[str, Flag] = {}
    for field, hint, value in _fields(kind, default):
        if is_dataclass(hint):
            flags |= {name: flag for name, flag in flags_of(hint, value, (*path, field)).items() if name not in flags}
        else:
            name = RENAMED.get(field, field)
            flags[name] = Flag(name, (*path, field), kind, _members(hint), value)
    return flags


def build(kind: Any, default: Any, values: Values) -> Any:
    """`default`, or the class's defaults, with `values` in place, by path. An untouched inner config stays itself."""
    arguments = {}
    for name, hint, value in _fields(kind, default):
        inner = {path[1:]: given for path, given in values.items() if path[0] == name}
        if is_dataclass(hint) and (inner or value is MISSING):
            arguments[name] = build(hint, value, inner)
        elif () in inner or value is not MISSING:
            arguments[name] = inner.get((), value)
    return kind(**arguments)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def from_args(flags: dict[str, Flag], args: list[str], name: str, about: str, positional: str | None = None) -> Values:
    """The values on a command line. Arguments that follow no flag go to the field named `positional`."""
    args = list(_marked(flags, args))
    parser = _parser(flags, name, about, positional, "--help" in args)
    parsed, others = parser.parse_known_args(args)
    given = vars(parsed)
    for argument in others:
        if positional is None or not argument.startswith(VALUE):
            word = argument.removeprefix(VALUE).partition("=")[0]
            hint = _nearest(word, [flag.spelling for flag in flags.values()])
            parser.error(f"unknown {'argument' if argument.startswith(VALUE) else 'flag'} {word!a}{hint}")
        given.setdefault(positional, []).append(_text(argument))
    for key, value in given.items():
        for text in map(str, value if isinstance(value, list) else [value]):
            # Python hands over the bytes that are not UTF-8 as surrogates, which serve in a file's name alone.
            if any("\ud800" <= letter <= "\udfff" for letter in text) and key != "out" and not os.path.exists(text):
                raise ValueError(f"{flags[key].spelling} is not UTF-8 text; convert it, or set the terminal to UTF-8")
    return {flags[key].path: flags[key].read(value, flags[key].spelling) for key, value in given.items()}


def from_file(flags: dict[str, Flag], file: str, name: str) -> Values:
    values: Values = {}
    for key, value in read_toml(file).items():
        if key not in flags or key == "config" or isinstance(value, dict):
            hint = "; keys stand at the top, in no table" if isinstance(value, dict) else _nearest(key, list(flags))
            raise ValueError(f"{file}: unknown key {key!r}{hint} (see palm-flash {name} --help)")
        values[flags[key].path] = flags[key].read(value, f"{file}: {key}")
    return values


def _marked(flags: dict[str, Flag], args: list[str]) -> Iterator[str]:
    """Each flag spelled with hyphens, and each value marked. A flag's first value may be any text, such as ---."""
    valued = {flag.spelling for flag in flags.values() if not flag.is_switch}
    switches = {flag.spelling for flag in flags.values() if flag.is_switch}
    switches |= {"--help", *(f"--no-{spelling[2:]}" for spelling in switches)}
    awaits_value = False
    for argument in args:
        spelling, equals, attached = argument.partition("=")
        spelling = spelling[:2] + spelling[2:].replace("_", "-")
        if spelling in valued:
            yield from (spelling, VALUE + attached) if equals else (spelling,)
        elif spelling in switches:
            yield spelling + equals + attached
        elif awaits_value or not (argument.startswith("--") or argument == "-h"):
            yield VALUE + argument
        elif argument != "--":
            yield "--help" if argument == "-h" else argument
        awaits_value = spelling in valued and not equals


def _parser(flags: dict[str, Flag], name: str, about: str, positional: str | None, with_help: bool) -> Parser:
    description = textwrap.fill(" ".join(about.split()), 100)
    if name in EXAMPLES:
        description += f"\n\nexample:\n  palm-flash {name} {EXAMPLES[name]}"
    parser = Parser(
        prog=f"palm-flash {name}",
        usage=f"%(prog)s {positional.upper()} [FLAGS]" if positional else "%(prog)s [FLAGS]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    groups = {title: parser.add_argument_group(title) for title in ("flags", *SECTIONS)}
    trains = any(flag.owner is TrainConfig for flag in flags.values())
    docs = {owner: _docstrings(owner) for owner in {flag.owner for flag in flags.values() if with_help}}
    common = [flags[name] for name in COMMON.split() if trains and name in flags]
    for flag in common + [flag for flag in flags.values() if flag not in common]:
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if not flag.is_switch:
            options = {"action": "extend", "nargs": "+"} if flag.sequence else {}
            options |= {"type": _text, "metavar": _metavar(flag)}
        text = _help(flag, docs.get(flag.owner, {}).get(flag.path[-1], ""))
        groups[_section(flag) if trains else "flags"].add_argument(flag.spelling, dest=flag.name, help=text, **options)
    return parser


def _text(argument: str) -> str:
    return argument.removeprefix(VALUE)


def _section(flag: Flag) -> str:
    by_owner = "architecture" if issubclass(flag.owner, PaLMConfig) else "data and task"
    by_owner = "optimization" if flag.owner is TrainConfig else by_owner
    return next((title for title, names in SECTIONS.items() if flag.name in names.split()), by_owner)


def _metavar(flag: Flag) -> str:
    kinds = _members(get_args(flag.sequence)[0]) if flag.sequence else flag.scalars
    return "|".join("|".join(_choices(kind)) or METAVARS.get(kind, "TEXT") for kind in kinds)


def _help(flag: Flag, doc: str) -> str:
    if flag.default is MISSING:
        doc += " (required)"
    elif flag.default not in (None, "", (), []) and flag.default is not False:
        doc += f" (default: {'on' if flag.default is True else flag.default})"
    return doc.replace("%", "%%")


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


def _nearest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"; did you mean {close[0]}?" if close else ""


def _fields(kind: Any, default: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each field's name, type, and value in `default` or else in the class. An inner config has its value's type."""
    hints = get_type_hints(kind)
    for field in fields(kind):
        if field.init:
            own = field.default if field.default_factory is MISSING else field.default_factory()
            value = getattr(default, field.name, own)
            yield field.name, type(value) if is_dataclass(value) else hints[field.name], value


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _choices(kind: Any) -> dict[str, Any]:
    return {str(choice): choice for choice in get_args(kind)} if get_origin(kind) is Literal else {}


def _read(kinds: Any, given: Any, source: str) -> Any:
    """`given` as the first of `kinds` that takes it. Anything is a text, so that is tried last."""
    for kind in sorted(kinds, key=lambda kind: kind is str):
        with suppress(KeyError, ValueError, TypeError, ArithmeticError):
            return _convert(kind, given)
    wanted = (", ".join(_choices(kind)) or WORDS.get(kind, "a text") for kind in kinds)
    raise ValueError(f"{source} must be {' or '.join(wanted)}, not {given!r}")


def _convert(kind: Any, given: Any) -> Any:
    if _choices(kind):
        return _choices(kind)[str(given)]
    if isinstance(given, bool) != (kind is bool) or isinstance(given, dict | list):
        raise TypeError
    if kind is int:  # 2e9 is a fair way to write a count of tokens
        if (number := Decimal(str(given))).adjusted() > 100 or number != int(number):
            raise ValueError
        return int(number)
    return kind(given)
