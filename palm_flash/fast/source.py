"""Is the plain model's code the code that the kernels and the exporter were written for?

Each part of the model is a few methods, with every function and constant that they reach in the plain files. A part is
edited if the syntax trees of those have another digest than in `SHIPPED`, or if one of them has been replaced since the
package was imported. Comments, docstrings, annotations and layout are no part of a tree.
"""

import ast
import functools
import hashlib
import inspect
import itertools
import operator
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

# The files whose functions are followed. Of any other function, only the name counts.
PLAIN_FILES = (
    *("palm_flash.palm", "palm_flash.layers.", "palm_flash.runtime."),
    *("palm_flash.attention.dispatch", "palm_flash.attention.reference", "palm_flash.attention.sdpa"),
    *("palm_flash.generation.loop", "palm_flash.generation.sampling"),
)
DERIVED = ("parts", "attn_width", "kv_width", "ff_width", "qk_norm_eps")  # what the config works out for a block
# Where each part starts, by module. A method that is reached through an object, as in `self.norm(x)`, is listed here.
PARTS = {
    "the blocks": {
        "palm_flash.layers.block": "ParallelBlock.__call__ ParallelBlock.forward",
        "palm_flash.layers.serial_block": "SerialBlock.__call__ SerialBlock.forward SerialBlock.attend "
        "SerialBlock.feed_forward",
        "palm_flash.layers.config": " ".join(f"PaLMConfig.{name}" for name in DERIVED),
        "palm_flash.layers.lora": "LoRA.__call__ LoRA.forward Adapter.merge_into",
        "palm_flash.layers.norm": "LayerNorm.__call__ LayerNorm.forward RMSNorm.__call__ RMSNorm.forward",
        "palm_flash.layers.rotary": "rotary_table",
        "palm_flash.runtime.quantized": "Int8Linear.forward",
        "torch.nn.functional": "dropout layer_norm silu",
    },
    "PaLM.forward": {"palm_flash.palm": "PaLM.__call__ PaLM.forward PaLM.checked"},
    "the hidden states": {
        "palm_flash.palm": "PaLM.hidden_states PaLM.adapters PaLM._scope PaLM.next_logits",
        "palm_flash.layers.cache": "KVCache",
    },
    "the logits": {"palm_flash.palm": "PaLM.output_layer PaLM.head_weight PaLM.logits"},
    "the loss": {"palm_flash.palm": "PaLM.cross_entropy", "torch.nn.functional": "cross_entropy"},
    "the log-probabilities": {"palm_flash.layers.loss": "logprobs_of"},
    "sampling": {"palm_flash.generation.loop": "plain_decode"},
}
# These vouch that the kernels and the exporter compute what the plain code does. If you have edited the model, leave
# them alone: the difference is what makes your code run. With new digests, the kernels would ignore your edit.
SHIPPED = {
    "the blocks": "c36f5010a0f8fc45",
    "PaLM.forward": "93f2b94ade0710e4",
    "the hidden states": "5258af5515c6a66f",
    "the logits": "b34ef8d4c6924195",
    "the loss": "841be2a7daf4c2ef",
    "the log-probabilities": "b08a5476dee574a0",
    "sampling": "cdbd27d31b52823e",
}
IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind", "ctx")


class Part:
    """The code of one part, as it was when the package was imported."""

    def __init__(self, starts: dict[str, str]) -> None:
        self.bindings: dict[tuple[Any, str], Any] = {}  # (module, class or function, attribute) -> value
        self.functions: list[tuple[str, CodeType]] = []  # each with the text of its file
        self.facts: set[str] = set()  # constants, and the names of what comes from other files
        for module, paths in starts.items():
            for path in paths.split():
                kind, _, name = path.rpartition(".")
                self._follow(getattr(sys.modules[module], kind, None) if kind else sys.modules[module], name)
        (self.owners, self.names), self.values = zip(*self.bindings), list(self.bindings.values())

    def now(self) -> Iterator[Any]:
        return map(getattr, self.owners, self.names, itertools.repeat(None))

    @functools.cached_property
    def digest(self) -> str:
        trees = (_function_trees(text).get(code.co_firstlineno, "") for text, code in self.functions)
        return hashlib.sha256("\n".join(sorted({*trees, *self.facts})).encode()).hexdigest()[:16]

    def _follow(self, owner: Any, name: str) -> None:
        if (owner, name) in self.bindings:
            return
        self.bindings[owner, name] = value = getattr(owner, name, None)
        if function := _plain_function(value):
            module, code = sys.modules[function.__globals__["__name__"]], function.__code__
            self.bindings[function, "__code__"] = code
            self.functions.append((_text(module), code))
            self.facts.add(f"{name} is {function.__qualname__}")
            for used in _names(code) & vars(module).keys():
                self._follow(module, used)
        elif isinstance(value, type) and value.__module__.startswith(PLAIN_FILES):
            self.facts.add(f"{name} is {value.__name__}")
            for member in dir(value):
                if isinstance(method := getattr(value, member), FunctionType | property) and _plain_function(method):
                    self._follow(value, member)
        elif isinstance(value, int | float | str):
            self.facts.add(f"{name} is {value!r}")
        elif isinstance(value, ModuleType):
            self.facts.add(f"{name} is {value.__name__}")
        elif isinstance(value, FunctionType):  # PyTorch is free to move and rename what `__call__` is
            package = value.__globals__.get("__name__", "").partition(".")[0]
            self.facts.add(f"{name} is {package}.{name if name == '__call__' else value.__name__}")


@functools.cache
def parts() -> dict[str, Part]:
    """`palm.py` calls this once it is imported, before a program can replace anything."""
    return {name: Part(starts) for name, starts in PARTS.items()}


def edit(name: str) -> str | None:
    """How the code of a part differs from ours, or None."""
    part = parts()[name]
    if not all(map(operator.is_, part.now(), part.values)):
        owner, attribute = next(key for (key, old), new in zip(part.bindings.items(), part.now()) if new is not old)
        return f"{owner.__name__}.{attribute} was replaced"
    return None if part.digest == SHIPPED[name] else f"the source of {name} was edited"


def syntax(node: Any) -> str:
    """A syntax tree as text. Unlike `ast.dump`, it is the same in every version of Python."""
    if isinstance(node, list):
        is_docstring = [isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant) for each in node]
        return "[" + ", ".join(syntax(each) for each, skipped in zip(node, is_docstring) if not skipped) + "]"
    if isinstance(node, ast.JoinedStr):  # Python 3.12 cuts up an f-string's text differently. Ours are all messages
        return "f" + syntax([each.value for each in node.values if isinstance(each, ast.FormattedValue)])
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in IGNORED_FIELDS)
    filled = sorted(f"{name}={syntax(value)}" for name, value in fields if value is not None and value != [])
    return f"{type(node).__name__}({', '.join(filled)})"


def _plain_function(value: Any) -> FunctionType | None:
    """The function in a plain file that `value` is, or that it wraps as a property or by a decorator in that file."""
    function = value.fget if isinstance(value, property) else value
    if isinstance(function, FunctionType) and function.__globals__.get("__name__") == "torch.utils._contextlib":
        function = inspect.unwrap(function)  # as under @torch.no_grad()
    if not isinstance(function, FunctionType) or not function.__globals__.get("__name__", "").startswith(PLAIN_FILES):
        return None
    return function if function.__code__.co_filename.endswith(".py") else None  # a dataclass's methods have no file


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {name for name in code.co_names if not name.startswith("__")}.union(*inner)


@functools.cache
def _text(module: Any) -> str:
    return module.__loader__.get_source(module.__name__) or ""


@functools.cache
def _function_trees(text: str) -> dict[int, str]:
    """By the line on which each starts, which is that of its first decorator."""
    functions = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
    return {(node.decorator_list[0] if node.decorator_list else node).lineno: syntax(node) for node in functions}
