"""Layers that stand where the constructor put others: what is stored of them, and which would not load back.

Int8 with a scale for each row, ours or torchao's, is part of the format, as `NAME.weight` and `NAME.scale`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from palm_flash.checkpoint.folder import PROJECTIONS, int8_names
from palm_flash.checkpoint.state_dict import as_floats, check_tensors, plain_key
from palm_flash.runtime.dtypes import is_packed, is_torchao
from palm_flash.runtime.modules import own_class
from palm_flash.runtime.quantized import Int8Linear, float_matrix

# Where torch.compile, activation checkpointing and FSDP keep the module that they run.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_quantized(layer: nn.Module) -> bool:
    weight = getattr(layer, "_parameters", {}).get("weight")
    return isinstance(layer, Int8Linear) or (weight is not None and is_packed(weight))


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((plain_key(name), layer) for name, layer in model.named_modules() if is_quantized(layer))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict as plain tensors. A quantized layer that the format has no place for gives its floats."""
    tensors = {plain_key(key): tensor for key, tensor in model.state_dict().items()}
    dtype = next(weight for weight in model.parameters() if not is_packed(weight)).dtype
    for name, layer in quantized_layers(model):
        if parts := _int8_parts(name, layer):
            tensors |= {f"{name}.weight": parts[0], f"{name}.scale": parts[1]}
        elif isinstance(layer, nn.Linear):
            tensors = {key: t for key, t in tensors.items() if not key.startswith(f"{name}.") or key == f"{name}.bias"}
            with torch.autocast(layer.weight.device.type, enabled=False):
                tensors[f"{name}.weight"] = float_matrix(layer, dtype).cpu()
        elif not isinstance(layer, Int8Linear):
            raise ValueError(f"{described(name, layer)}, which cannot be saved; quantize linear layers only")
    return tensors


def lossy_layer(model: nn.Module) -> str | None:
    """The first layer that is quantized in a way that the format does not have."""
    for name, layer in quantized_layers(model):
        if not isinstance(layer, Int8Linear) and not _row_scaled(layer):
            return described(name, layer)
    return None


def swapped_layer(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """The first layer of `model` that is not what stands there in `rebuilt`, a model of the same settings."""
    for name, expected in list(rebuilt.named_modules())[1:]:
        try:
            layer = model.get_submodule(name)
        except AttributeError:
            return f"{name} is missing"
        while inner := next((layer._modules[key] for key in WRAPPED if key in layer._modules), None):
            layer = inner
        kind = own_class(layer)
        if isinstance(expected, nn.ModuleList) and isinstance(layer, nn.ModuleList) and len(layer) != len(expected):
            return f"{name} has {len(layer)} modules and not {len(expected)}"
        is_stored = name.endswith(PROJECTIONS) if kind is Int8Linear else is_quantized(layer)
        is_linear = type(expected) is nn.Linear and (is_stored or getattr(layer, "trains_in_fp8", False))
        # A block of the user's is recorded as the model's class.
        is_own_block = hasattr(expected, "proj_in") and issubclass(kind, type(expected))
        if not (kind is type(expected) or is_linear or is_own_block):
            return f"{name} is a {kind.__module__.partition('.')[0]} {kind.__name__}"
    return None


def make_int8(model: nn.Module, names: list[str]) -> None:
    """Put empty int8 layers in place of those that are named, where the model has them."""
    for name, layer in list(model.named_modules()):
        if name in names and type(layer) is nn.Linear:
            owner, _, attribute = name.rpartition(".")
            with torch.device("meta"):
                setattr(model.get_submodule(owner), attribute, Int8Linear(layer.in_features, layer.out_features))


def fill(model: nn.Module, tensors: dict[str, Tensor], source: str | Path) -> None:
    """Copy `tensors` into a model, or raise and change nothing. A float layer also takes int8."""
    layers = dict(quantized_layers(model))
    if stuck := [name for name in layers if name not in int8_names(tensors) or not _int8_parts(name, layers[name])]:
        raise ValueError(f"{described(stuck[0], layers[stuck[0]])}, which cannot take {source}; load, then quantize")
    tensors, own = as_floats(tensors, keep=layers), stored_tensors(model)
    check_tensors(tensors, own, source)
    for name, layer in layers.items():
        if is_torchao(layer.weight):  # its scales may be fewer than the file's
            layer.weight.scale = own[f"{name}.scale"].clone()[:, None]
            layer.weight.zero_point = torch.zeros_like(layer.weight.scale, dtype=torch.int8)
            layer.weight.block_size = [1, layer.in_features]
        for key, tensor in zip(("weight", "scale"), _int8_parts(name, layer) or ()):
            tensor.copy_(tensors[f"{name}.{key}"])
    keys = (key for key in model.state_dict() if plain_key(key).rpartition(".")[0] not in layers)
    model.load_state_dict({key: tensors[plain_key(key)] for key in keys}, strict=not layers)


def _int8_parts(name: str, layer: Any) -> tuple[Tensor, Tensor] | None:
    if not name.endswith(PROJECTIONS) or not (type(layer) is Int8Linear or _row_scaled(layer)):
        return None
    if type(layer) is Int8Linear:
        return layer.weight, layer.scale
    return layer.weight.qdata, layer.weight.scale.flatten().expand(layer.out_features)


def _row_scaled(layer: Any) -> bool:
    """Whether it is torchao's int8, of the weights alone and symmetric, with one scale a row or one in all."""
    weight = layer.weight
    if type(weight).__name__ != "Int8Tensor" or weight.block_size[-1] != weight.shape[-1]:
        return False
    extras = (getattr(weight, name, None) for name in ("act_quant_kwargs", "act_pre_scale"))
    return all(extra is None for extra in extras) and (weight.zero_point is None or not weight.zero_point.any())


def described(name: str, layer: Any) -> str:
    kind = type(layer.weight) if is_torchao(layer.weight) else type(layer)
    return f"{name} is a {kind.__module__.partition('.')[0]} {kind.__name__}"
