"""Is a module the one that we ship? A twin reads weights and calls no module, so it would miss any change to one.

Each function returns the first difference that it finds, in words, or None. Edits to our source are `trials`' job.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.nn.modules.module as torch_module
from torch import Tensor, nn

from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter, LoRA
from palm_flash.layers.norm import LayerNorm
from palm_flash.layers.quantized import Int8Linear

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]
_hook_groups = operator.itemgetter(*HOOKS)
HEAD = ("head_weight", "logits", "cross_entropy")  # the methods of `PaLM` that the loss's twin stands for
BODY = ("forward", "hidden_states", "next_logits")
LAYERS = ("block", "norm", "rotary", "lora", "frozen", "sequences")
PLAIN_FILES = [f"palm_flash.{name}" for name in ("palm", "generation.sampling", *(f"layers.{n}" for n in LAYERS))]


def is_sharded(module: nn.Module) -> bool:
    """FSDP2 gives a module a class of its own, and hooks that gather its weights while it is called."""
    return type(module).__bases__[0].__name__ == "FSDPModule"


def own_class(module: nn.Module) -> type:
    return type(module).__bases__[1] if is_sharded(module) else type(module)


def stock_class(palm: nn.Module) -> Any:
    """`PaLM`, which this package stands below and cannot import."""
    return next((kind for kind in type(palm).__mro__ if kind.__module__ == "palm_flash.palm"), None)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call runs other code than the class's `forward`, and PyTorch's own sharding."""
    state = vars(module)
    found = any(groups := _hook_groups(state))
    if found and is_sharded(module):
        homes = (getattr(hook, "__module__", "") for group in groups for hook in group.values())
        found = not all(home.startswith("torch.distributed") for home in homes)
    return found or any(GLOBAL_HOOKS) or "forward" in state or any(map(_watches, module._parameters.values()))


class GradientMask:
    """A tensor hook that only multiplies the gradient. A graph can replay that, so it counts as no hook."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.mask


def hooked(model: nn.Module) -> str | None:
    return next((f"{name or 'the model'} has a hook" for name, m in model.named_modules() if has_hooks(m)), None)


@contextmanager
def hooks_lifted(model: nn.Module) -> Iterator[None]:
    """For a pass of our own, which the user's forward hooks should not see."""
    held = [(vars(module), name, vars(module)[name]) for module in model.modules() for name in HOOKS[:2]]
    for state, name, hooks in held:
        state[name] = type(hooks)()
    try:
        yield
    finally:
        for state, name, hooks in held:
            state[name] = hooks


def replaced(module: nn.Module, methods: Iterable[str]) -> str | None:
    """The first of these methods that was written outside PyTorch's layers and this package."""
    for name in methods:
        home = getattr(getattr(type(module), name), "__globals__", {}).get("__name__", "")
        if name in vars(module) or not home.startswith(("palm_flash.", "torch.nn.modules.")):
            return f"{type(module).__name__} has its own {name}"
    return None


def _change(module: nn.Module, kind: type, parts: set[str]) -> str | None:
    name = type(module).__name__
    if type(module) is not kind and own_class(module) is not kind:
        return f"{name} stands in place of {kind.__name__}"
    if has_hooks(module):
        return f"the {name} has a hook"
    held = {key for key, part in (module._parameters | module._buffers | module._modules).items() if part is not None}
    if held != parts:
        return f"the {name} has {'no ' * (held < parts)}{min(held ^ parts)}"
    return replaced(module, ["forward"])


def leaf_edit(layer: Any, kind: type, shape: tuple[int, ...]) -> str | None:
    """Of a layer that has a weight and nothing else."""
    if edit := _change(layer, kind, {"weight"}):
        return edit
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        return f"the {kind.__name__}'s weight is a {type(layer.weight).__name__}"
    if weight.shape != shape or (len(shape) == 1 and not weight.is_contiguous()):
        return f"the {kind.__name__} has another shape or layout"
    if kind is nn.Embedding and (layer.padding_idx is not None or layer.max_norm or layer.scale_grad_by_freq):
        return "the Embedding has options"
    return None


def int8_parts(layer: Any) -> tuple[Tensor, Tensor] | None:
    """The int8 matrix and its rows' scales, if that is all there is to a layer: ours, or torchao's weight-only one."""
    if type(layer) is Int8Linear:
        return None if _change(layer, Int8Linear, {"weight", "scale"}) else (layer.weight, layer.scale)
    weight: Any = getattr(layer, "weight", None)
    if type(weight).__name__ != "Int8Tensor" or _change(layer, nn.Linear, {"weight"}):
        return None
    extras = ("act_quant_kwargs", "act_pre_scale", "act_quant_scale")
    if any(getattr(weight, name, None) is not None for name in extras) or weight.scale.numel() != len(weight):
        return None
    zero_point = getattr(weight, "zero_point", None)
    if zero_point is not None and not hasattr(zero_point, "_is_zero"):
        zero_point._is_zero = not zero_point.any()  # noted, since looking waits for the GPU
    return (weight.qdata, weight.scale.view(-1)) if zero_point is None or zero_point._is_zero else None


def block_edit(block: Any, config: PaLMConfig) -> str | None:
    """Of a block itself. `weights_edit` looks at its layers."""
    parts = {"norm", "proj_in", "proj_out", *["qk_gain"] * config.qk_rmsnorm}
    if edit := _change(block, ParallelBlock, parts):
        return edit
    if block.config is not config and block.config != config:
        return "a block has its own config"
    added = [name for name in vars(block) if name[0] != "_" and name not in ("training", "config", "qk_gain")]
    return f"a block has the attribute {added[0]}" if added else None


def weights_edit(block: Any, config: PaLMConfig, int8: bool = False) -> str | None:
    shapes = (sum(config.parts), config.dim), (config.dim, config.attn_width + config.ff_width)
    layers, gain = block._modules, block.qk_gain
    for linear, shape in zip((layers["proj_in"], layers["proj_out"]), shapes):
        kind = (
            type(linear) if getattr(type(linear), "trains_in_fp8", False) else nn.Linear
        )  # ours, and asked for by name
        parts = int8_parts(linear) if int8 else None
        if not (parts and parts[0].shape == shape) and (edit := leaf_edit(linear, kind, shape)):
            return edit
    if gain is not None and not (gain.shape == (2, config.dim_head) and gain.is_contiguous()):
        return "a qk_gain has another shape or layout"
    return leaf_edit(layers["norm"], LayerNorm, (config.dim,))


def blocks_edit(palm: Any, int8: bool = False) -> str | None:
    """A sharded block's weights are whole only while it is called, so they are looked at then."""
    edit = _first(block_edit(block, palm.config) for block in palm.layers)
    return edit or _first(weights_edit(block, palm.config, int8) for block in palm.layers if not is_sharded(block))


def adapter_edit(adapter: Any) -> str | None:
    if adapter is None:
        return None
    edit = None if type(adapter) is Adapter else f"{type(adapter).__name__} stands in place of Adapter"
    return edit or _first(_change(lora, LoRA, {"A", "B"}) for lora in adapter.children())


def head_edit(palm: Any) -> str | None:
    shape = palm.config.num_tokens, palm.config.dim
    return replaced(palm, HEAD) or leaf_edit(palm.token_emb, nn.Embedding, shape) or _added(palm)


def wraps_forward(palm: nn.Module) -> bool:
    """Whether a call does more than `PaLM.forward`, so that training and sampling must go through the call."""
    return has_hooks(palm) or replaced(palm, ["forward"]) is not None


def model_edit(palm: Any, int8: bool = False) -> str | None:
    """Of anything in a `PaLM`. With `int8`, a quantized layer that the decode kernels can read counts as stock."""
    config = palm.config
    return (
        replaced(palm, BODY)
        or ("the model has a hook" if has_hooks(palm) else None)
        or (None if len(palm.layers) == config.depth else "blocks were added or removed")
        or blocks_edit(palm, int8)
        or head_edit(palm)
        or leaf_edit(palm.norm, LayerNorm, (config.dim,))
        or _first(adapter_edit(adapter) for scope in palm.finetune_modules.values() for adapter in scope)
    )


def fingerprint(model: nn.Module) -> tuple:
    """All that a CUDA graph of `model` takes for granted: modules, hooks, addresses and plain attributes."""
    facts: list[Any] = [source_identity(), any(GLOBAL_HOOKS)]
    for module in model.modules():
        state = vars(module)
        facts += type(module), type(module).forward, *[len(state[name]) for name in HOOKS]
        facts += map(_fact, (*module._parameters.values(), *module._buffers.values()))
        facts += [_fact(state[name]) for name in sorted(state.keys() - _MODULE_STATE)]
    return tuple(facts)


def source_identity() -> int:
    """Changes when a function or constant of the plain files is replaced in a running program."""
    global _source
    values = list(itertools.chain.from_iterable(namespace.values() for namespace in _namespaces()))
    if len(values) != len(_source[0]) or not all(map(operator.is_, values, _source[0])):
        kept = (filter(callable, n.values()) if type(n) is not dict else n.values() for n in _namespaces())
        _source = values, hash(tuple(map(id, itertools.chain.from_iterable(kept))))
    return _source[1]


_source: tuple[list, int] = [], 0  # as last seen, since comparing is quicker than hashing
_MODULE_STATE = set(vars(nn.Module())) - {"training"}


def _watches(weight: Tensor | None) -> bool:
    if weight is None or not (weight._backward_hooks or weight._post_accumulate_grad_hooks):
        return False
    kinds = set(map(type, (weight._backward_hooks or {}).values()))
    return bool(weight._post_accumulate_grad_hooks or kinds - {GradientMask})


def _fact(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, PaLMConfig):
        return value
    if isinstance(value, Tensor):
        hooks = _watches(value)
        return (value.data_ptr() if type(value) in (Tensor, nn.Parameter) else id(value)), value.requires_grad, hooks
    if isinstance(value, list | dict | set):
        return id(value), len(value)
    return id(value)


@functools.cache
def _namespaces() -> list[Mapping[str, Any]]:
    """Of the plain files and of their classes."""
    found: list[Mapping[str, Any]] = []
    for name in PLAIN_FILES:
        module = vars(sys.modules[name])
        module.setdefault("__warningregistry__", {})  # Python would add it later, which is no edit
        found += module, *(vars(kind) for kind in module.values() if isinstance(kind, type) and kind.__module__ == name)
    return found


def _added(palm: nn.Module) -> str | None:
    names = {*palm._parameters, *palm._buffers, *palm._modules} - {"token_emb", "layers", "norm", "finetune_modules"}
    return f"the model has {min(names)}" if names else None


def _first(edits: Iterable[str | None]) -> str | None:
    return next(filter(None, edits), None)
