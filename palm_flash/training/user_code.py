"""The user's own classes and functions, which flags name as MODULE:NAME."""

import ast
import hashlib
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from palm_flash.palm import PaLM

NAME = re.compile(r"(\w[\w.]*):(\w+)")
MARK = "__named_by_user__"  # an attribute that `find` sets on the user's package
LIBRARIES = ("palm_flash", "torch", "torchao", "bitsandbytes", *sys.stdlib_module_names)


def find(spec: str, flag: str, kind: str) -> Any:
    """What `spec` names, from a module in this folder or on Python's path. `flag` and `kind` word the errors."""
    if not (match := NAME.fullmatch(spec)):
        raise ValueError(f"{flag} {spec}: give MODULE:{kind.upper()}, with a module in this folder, without .py")
    module, name = match.groups()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not look there
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # the module is there, and one of its own imports is not
            raise
        raise ValueError(f"{flag} {spec}: {error}; name a module in this folder, without .py") from error
    except (ValueError, OSError) as error:  # which a command would cut down to one line
        raise ImportError(f"{flag} {spec}: importing {module} failed") from error
    if not callable(found):
        raise ValueError(f"{flag} {spec}: {module} has no {kind} {name}; check the name")
    for package in {_package(module), _package(getattr(found, "__module__", None) or module)}:
        if package not in LIBRARIES and package in sys.modules:
            setattr(sys.modules[package], MARK, True)
    return found


def palm_class(spec: str | None) -> type[PaLM]:
    """The class that `--model-class` names."""
    kind = PaLM if spec is None else find(spec, "--model-class", "class")
    if not (isinstance(kind, type) and issubclass(kind, PaLM)):
        raise ValueError(f"--model-class {spec} is no subclass of PaLM; to use a block, set a subclass's block_class")
    return kind


def raised(error: BaseException) -> bool:
    """Whether `error` passed through a package that the user named."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(hasattr(sys.modules.get(_package(module)), MARK) for module in modules)


def digests(things: Iterable[Any]) -> dict[str, str]:
    """A hash of each module of the user's that defines one of these classes or functions. Comments do not count."""
    found = {}
    for module in {getattr(thing, "__module__", None) or "builtins" for thing in things}:
        if _package(module) not in LIBRARIES:
            with suppress(KeyError, OSError, TypeError, SyntaxError):  # as in a notebook, which has no file
                code = ast.unparse(ast.parse(inspect.getsource(sys.modules[module])))
                found[module] = hashlib.sha256(code.encode()).hexdigest()
    return found


def _package(module: str) -> str:
    return module.partition(".")[0]
